"""A real Redis Cluster: three masters, each with a replica. To a `Fleet` it stands for the shop's master."""

import contextlib

import redis
from redis.crc import key_slot

from celeriac.testing.waiting import wait_until
from support.servers import DURABLE, RedisServer, free_port

SLOT = key_slot(b"shop")


def ask(node, *command):
    """Past redis-py's parsing, which differs between its versions."""
    connection = redis.Connection(node.host, node.port, decode_responses=True, protocol=2)
    with contextlib.ExitStack() as stack:
        stack.callback(connection.disconnect)
        connection.send_command(*command)
        return connection.read_response()


class Cluster:
    def __init__(self, folder, settings=DURABLE):
        self.nodes = []
        for number in range(6):
            bus = free_port()
            options = f"--cluster-enabled yes --cluster-port {bus} --cluster-node-timeout 1500"
            options += " --repl-diskless-sync-delay 0 --cluster-allow-replica-migration no"
            options += " --repl-ping-replica-period 1 --cluster-replica-validity-factor 0"
            self.nodes.append(node := RedisServer(folder / f"node{number}", *settings, *options.split()))
            node.id = ask(node, "CLUSTER", "MYID")
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if number < 3:
                ask(node, "CLUSTER", "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
            for other in self.nodes[:-1]:
                ask(other, "CLUSTER", "MEET", node.host, node.port, bus)
        for master, replica in zip(self.nodes[:3], self.nodes[3:], strict=True):
            wait_until(lambda m=master, r=replica: m.id in ask(r, "CLUSTER", "NODES"), "the nodes to meet")
            ask(replica, "CLUSTER", "REPLICATE", master.id)
        self.settle()
        self.url = self.master.url

    def settle(self):
        def is_whole():
            views = [ask(node, "CLUSTER", "NODES") for node in self.nodes]
            return (
                all(view.count("slave") == 3 and "fail" not in view for view in views)
                and all("cluster_state:ok" in ask(node, "CLUSTER", "INFO") for node in self.nodes)
                and sum(ask(node, "INFO", "replication").count("state=online") for node in self.nodes) == 3
            )

        wait_until(is_whole, "the cluster to be whole", 60)

    @property
    def master(self):
        living = next(node for node in self.nodes if node.process.alive)
        [port] = [
            port
            for first, last, (_, port, *_), *_ in ask(living, "CLUSTER", "SLOTS")
            if first <= SLOT <= last
        ]
        return next(node for node in self.nodes if node.port == port)

    @property
    def client(self):
        return self.master.client

    @property
    def process(self):
        return self.master.process

    def kill(self):
        for node in self.nodes:
            node.kill()

    def fail_over(self, meanwhile=lambda: None):
        old = self.master
        old.kill()
        wait_until(lambda: self.master is not old, "a replica to take over", 60)
        meanwhile()
        old.start()
        self.settle()

    def move_slot(self, meanwhile=lambda: None):
        """As `redis-cli --cluster reshard` does. `meanwhile` runs with half of the keys moved."""
        source = self.master
        masters = [node for node in self.nodes if ask(node, "ROLE")[0] == "master"]
        target = next(node for node in masters if node is not source)
        ask(target, "CLUSTER", "SETSLOT", SLOT, "IMPORTING", source.id)
        ask(source, "CLUSTER", "SETSLOT", SLOT, "MIGRATING", target.id)

        def move(count):
            if keys := ask(source, "CLUSTER", "GETKEYSINSLOT", SLOT, count):
                ask(source, "MIGRATE", target.host, target.port, "", 0, 5000, "KEYS", *keys)
            return keys

        move(ask(source, "CLUSTER", "COUNTKEYSINSLOT", SLOT) // 2)
        meanwhile()
        while move(100):
            pass
        for node in (target, source, *masters):
            ask(node, "CLUSTER", "SETSLOT", SLOT, "NODE", target.id)
        self.settle()
