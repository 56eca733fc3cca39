"""Redis as teams rent it, each restriction imitated on a local server."""

import signal
import threading

import pytest
from redis.credentials import CredentialProvider

from celeriac import Celeriac, ConfigError, RedisUnavailable
from celeriac.testing import batch, call
from celeriac_workers.loops import engine_loop
from support.cluster import Cluster
from support.fleet import PATIENCE, Fleet, pending, task_events, until
from support.servers import DURABLE, RedisServer

NO_CONFIG = ("--rename-command", "CONFIG", "")


def add_replica(fleet):
    replica = RedisServer(fleet.folder / "replica", "--replicaof", "127.0.0.1", fleet.redis.port)
    fleet.callback(replica.kill)
    until(lambda: fleet.redis.client.info().get("slave0", {}).get("state") == "online")
    return replica


def replicated(folder, *settings):
    return Fleet(folder, (*settings, "--repl-diskless-sync-delay", "0"))


@pytest.mark.slow
def test_on_a_cluster_all_goes_on_through_a_move_of_the_slot_and_the_loss_of_the_named_node(tmp_path):
    with Fleet(tmp_path, redis=Cluster(tmp_path, settings=())) as fleet:
        workers = [fleet.worker("-Q", "turns"), fleet.worker("-Q", "tools", "-P", "threads", "-c", "4")]
        run = fleet.start(
            batch(call("write", tag="a", gate="moving"), call("write", tag="b", gate="failing")),
            call("gated", tag="c"),
            "Done.",
        )
        fleet.noted("start a", "start b")

        def with_half_of_the_keys_moved():
            fleet.open("moving")
            with pytest.raises(RedisUnavailable):
                run.info()

        named = fleet.redis.master
        fleet.redis.move_slot(with_half_of_the_keys_moved)
        until(lambda: run.calls()[0].output)
        fleet.redis.move_slot()
        assert fleet.redis.master is named
        fleet.redis.fail_over(lambda: (fleet.open("failing"), run.approve(pending(run)[0].id)))
        assert run.result(PATIENCE) == "Done."
        assert ([made.output for made in run.calls()], len(fleet.ledger)) == (list("abc"), 6)

        until(lambda: len(fleet.app.celery.control.ping(limit=2, timeout=3)) == 2)
        with task_events(fleet.app) as (seen, _):
            assert fleet.start("Done.", agent="noisy", id="n").result(PATIENCE) == "Done."
            fleet.noted("notice n done")
            until(lambda: any(event.get("name") == "noisy.turn" for event in list(seen)))
        assert all(worker.alive for worker in workers) and "wait for its replicas: 1" in fleet.cli(
            "doctor", "--deep", code=1
        )


def test_with_config_hidden_the_advice_is_one_that_can_be_followed(tmp_path):
    with replicated(tmp_path, *NO_CONFIG) as fleet:
        advice = fleet.worker().log
        assert "Add a replica" in advice and "appendfsync" not in advice
        assert "warning" not in fleet.cli("doctor", "--url", f"{fleet.url}?durable=true")
        add_replica(fleet)
        assert "warning" not in fleet.cli("doctor")
        assert fleet.answer(call("write", tag="w")).results == ["w"]


def test_durable_in_the_url_is_refused_where_redis_shows_otherwise(tmp_path):
    with Fleet(tmp_path, ()) as fleet, pytest.raises(ConfigError, match="Leave it out"):
        Celeriac(url=f"{fleet.url}?durable=true").runs()


@pytest.mark.parametrize("wait", [(), ("--rename-command", "WAIT", "")], ids=["with WAIT", "without"])
def test_a_start_a_message_and_a_decision_are_accepted_only_once_the_replica_has_them(tmp_path, wait):
    with replicated(tmp_path, *DURABLE, *wait) as fleet:
        replica = add_replica(fleet)
        worker = fleet.worker()
        assert ("Redis refuses WAIT" in worker.log) == ("refuses WAIT" in fleet.cli("doctor")) == bool(wait)
        run = fleet.start(call("gated", tag="g"), "Done.", "Done.", id="first")
        assert replica.client.exists("celeriac:{shop}:run:first")
        [asked] = pending(run)
        replica.process.signal(signal.SIGSTOP)
        refused = []

        def attempt(act):
            with pytest.raises(RedisUnavailable, match="replicas") as error:
                act()
            refused.append(error)

        acts = (
            lambda: fleet.start("Done."),
            lambda: fleet.shop.clerk.s(fleet.script("Done.")).delay(),
            lambda: run.send("More."),
            lambda: run.approve(asked.id),
        )
        threads = [threading.Thread(target=attempt, args=[act]) for act in acts]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert (len(refused), fleet.ledger) == (4, [])
        replica.process.signal(signal.SIGCONT)
        assert fleet.answer(call("write", tag="w")).results == ["w"]


def test_a_refused_command_is_named_at_start_and_done_without_where_that_is_possible(own):
    own.redis.client.execute_command("ACL", "SETUSER", "default", "-pubsub")
    worker = own.worker()
    assert own.answer(call("write", tag="w")).results == ["w"]
    assert "refuses PUBSUB" in worker.log and "failed in Redis" not in worker.log
    own.redis.client.execute_command("ACL", "SETUSER", "default", "-blmove")
    assert "problem Redis refuses BLMOVE" in own.cli("doctor", code=1)
    stopped = own.worker(wait=False)
    assert stopped.popen.wait(PATIENCE) != 0 and "grant `+blmove`" in stopped.log


class Tokens(CredentialProvider):
    def __init__(self, path):
        self.path = path

    def get_credentials(self):
        return "app", self.path.read_text()


@pytest.mark.parametrize("pool", [(), ("-P", "threads")], ids=str)
def test_a_credential_provider_is_asked_again_when_its_token_has_expired(own, pool):
    admin, token = own.redis.client, own.folder / "token"

    def issue(secret):
        admin.execute_command("ACL", "SETUSER", "app", "on", "resetpass", f">{secret}", "~*", "&*", "+@all")
        token.write_text(secret)
        admin.execute_command("CLIENT", "KILL", "USER", "app")

    (own.folder / "iam.py").write_text(f"""
from pathlib import Path
from celeriac import Celeriac
from test_rented import Tokens
app = Celeriac("shop", credential_provider=Tokens(Path({str(token)!r})))
app.agent("clerk")
""")
    issue("s3cret-1")
    engine_loop.wait(own.app.store.fleet.workers())  # The test's own connections stay logged in.
    admin.execute_command("ACL", "SETUSER", "default", ">another")
    own.audited = False
    own.spec = "iam:app"
    worker = own.worker(*pool)
    app = Celeriac("shop", own.url, credential_provider=Tokens(token))
    own.callback(app.binding.disconnect)
    clerk = app.agent("clerk")
    assert clerk.start(own.script("One.")).result(PATIENCE) == "One."
    issue("s3cret-2")
    assert clerk.start(own.script("Two.")).result(PATIENCE) == "Two."
    until(lambda: app.celery.control.ping(limit=1, timeout=3))
    assert "s3cret" not in worker.log


def test_an_idle_fleet_is_quiet_and_a_timer_wakes_its_rescuer(own):
    own.add_workers(3)
    own.answer(call("echo"))

    def upkeep():
        return own.redis.client.hget("celeriac:{shop}:meta", "upkeep")

    until(lambda: b"quiet" in upkeep())
    with own.redis.client.monitor() as monitor:
        sent = []
        while len(sent) < 30:
            if (command := monitor.next_command())["client_type"] != "lua":
                sent.append(command["time"])
    assert len(sent) / (sent[-1] - sent[0]) / 3 < 1.5  # A slow machine only lowers it.
    assert own.answer(call("sleep", seconds=0.1)).results


def test_when_the_rescuer_is_killed_another_takes_over_its_calls_and_timers(own):
    first = own.worker()
    until(lambda: b'"by"' in (own.redis.client.hget("celeriac:{shop}:meta", "upkeep") or b""))
    run = own.start(call("read", tag="r", gate="go"), call("sleep", seconds=0.1), "Done.")
    own.noted("start r")
    own.worker()
    first.kill()
    own.open("go")
    assert run.result(PATIENCE) == "Done." and own.ledger.count("start r") == 2
