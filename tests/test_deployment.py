"""Several machines, Compose, and installing outside the checkout."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
import zipfile

import pytest

from celeriac.local.binary import find_server
from celeriac.testing import batch, call
from support.fleet import Fleet, until
from support.servers import DURABLE, ROOT, RedisServer, clean_env, free_port, listening


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Network(contextlib.ExitStack):
    """Hosts in network namespaces, on a bridge that this process is on too."""

    def __init__(self):
        super().__init__()
        self.tag, self.subnet, self.hosts = f"c{os.getpid()}", f"198.18.{os.getpid() % 250}", 1
        try:
            ip(f"link add {self.tag} type bridge")
            self.callback(ip, f"link del {self.tag}")
            ip(f"netns add {self.tag}")
            ip(f"netns del {self.tag}")
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            pytest.skip(
                f"network namespaces cannot be made here; that takes Linux, iproute2 and root ({error})"
            )
        ip(f"addr add {self.subnet}.1/24 dev {self.tag}")
        ip(f"link set {self.tag} up")

    def add_host(self):
        """Its cable's name, its address, and the prefix that runs a command on it."""
        self.hosts += 1
        name, address = f"{self.tag}h{self.hosts}", f"{self.subnet}.{self.hosts}"
        ip(f"netns add {name}")
        self.callback(ip, f"netns del {name}")
        ip(f"link add {name} type veth peer name eth0 netns {name}")
        ip(f"link set {name} master {self.tag} up")
        ip(f"-n {name} addr add {address}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")
        return name, address, ("ip", "netns", "exec", name)


@pytest.mark.slow
def test_a_run_spans_hosts_while_one_joins_and_another_is_cut_off_and_let_back(tmp_path):
    with Network() as network:
        _, address, runner = network.add_host()
        redis = RedisServer(
            tmp_path / "redis", *DURABLE, "--protected-mode", "no", host=address, runner=runner
        )
        with Fleet(tmp_path, redis=redis, host=f"{network.subnet}.1") as fleet:

            def worker_on_a_new_host(*flags):
                cable, _, runner = network.add_host()
                return cable, fleet.worker(*flags, runner=runner)

            worker_on_a_new_host("-Q", "turns")
            _, gpu = worker_on_a_new_host("-Q", "gpu")
            cable, unlucky = worker_on_a_new_host("-Q", "tools", "-c", "2")
            held = [call("write", tag="w", gate="go"), call("read", tag="r", gate="go")]
            first = batch(*held, *(call("write", tag=f"t{n}") for n in range(6)), call("on_gpu", tag="g"))
            run = fleet.start(first, call("gated", tag="back"), "Done.")
            fleet.noted("start w", "start r")
            ip(f"link set {cable} down")
            _, late = worker_on_a_new_host("-Q", "tools")
            fleet.open("go")
            [gated] = until(run.pending)
            ip(f"link set {cable} up")
            late.kill()
            run.approve(gated.id)
            fleet.finish(run)
            lost, *others = run.calls()
            assert (lost.failure, fleet.ledger.count("start w")) == ("unknown", 1)
            assert [made.output for made in others] == ["r", *(f"t{n}" for n in range(6)), "g", "back"]
            assert [made.worker for made in others] == [late.name] * 7 + [gpu.name, unlucky.name]


@pytest.fixture
def services():
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    # As docs/deployment.md sets them for the demo without a key.
    env = clean_env(
        REDIS_PASSWORD="r3dis",
        FLOWER_PASSWORD="fl0wer",
        ANTHROPIC_API_KEY="scripted",
        ANTHROPIC_BASE_URL="http://scripted:8000",
    )
    command = [
        "docker-compose",
        "--env-file",
        os.devnull,
        "--profile",
        "scripted",
        "config",
        "--format",
        "json",
    ]
    return json.loads(subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True).stdout)[
        "services"
    ]


def test_compose_is_closed_by_default(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert {service["user"] for service in services.values()} == {"1000", "redis", "postgres"}
    assert [
        name for name, service in services.items() if "ANTHROPIC_API_KEY" in service.get("environment", ())
    ] == ["orchestrator"]
    assert "r3dis" in services["redis"]["command"] and services["redis"]["volumes"][0]["target"] == "/data"


@pytest.mark.slow
def test_the_demo_runs_through_each_compose_services_own_command_and_environment(own, services, postgres):
    ports = {fixed: str(free_port()) for fixed in ("6379", "5555", "8000")}

    def local(text):
        """Only addresses change: every service is on this machine's loopback."""
        text = postgres.url if "@postgres:" in text else text
        text = re.sub(r"(?<=[@/])(redis|scripted)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return (
            find_server()
            if text == "redis-server"
            else re.sub(rf"\b({'|'.join(ports)})\b", lambda found: ports[found[0]], text)
        )

    own.env = clean_env()
    processes = []
    for name in ["redis", "scripted", "orchestrator", "worker", "worker", "flower"]:
        env = {key: local(value) for key, value in services[name].get("environment", {}).items()}
        processes.append(own.spawn(*map(local, services[name]["command"]), env=env))
        processes[0].wait_for(lambda: listening(int(ports["6379"])), "Redis")
    own.env, own.spec = own.env | env, env["CELERIAC_APP"]
    until(
        lambda: (
            all("[queues]" in process.log for process in processes[2:5])
            and listening(int(ports["5555"]))
            and listening(int(ports["8000"]))
        )
    )
    until(lambda: subprocess.run(["celeriac", "doctor"], env=own.env, capture_output=True).returncode == 0)
    said = own.cli("demo")
    assert "workers that already serve" in said and "T09:00:00  Taxes due" in said
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, site := f"http://127.0.0.1:{ports['5555']}", "admin", "fl0wer")
    assert (
        b"Set two reminders"
        in urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
        .open(f"{site}/runs")
        .read()
    )


def test_the_wheel_holds_every_source_file(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    folders = (ROOT / "orchestrator", ROOT / "workers")
    source = {
        str(f.relative_to(folder))
        for folder in folders
        for f in folder.rglob("*")
        if f.is_file() and f.suffix != ".pyc"
    }
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {"celeriac/py.typed", "celeriac_workers/py.typed"} <= source <= packed
