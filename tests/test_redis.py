"""Restarts, failovers, full servers, logins and settings."""

import asyncio
import concurrent.futures
import contextlib
import json
import signal
import subprocess

import pytest
import redis

from celeriac import Celeriac, ConfigError, RedisFull, RedisUnavailable, RunPaused
from celeriac.local.binary import find_server
from celeriac.testing import batch, call
from celeriac_workers.engine import claims
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.server import Server
from celeriac_workers.engine.wire import OUTAGES
from celeriac_workers.loops import engine_loop
from support import shop
from support.fleet import PATIENCE, Fleet, until
from support.servers import DURABLE, Process, RedisServer, free_port, listening


@pytest.mark.parametrize("pool", [(), ("-P", "prefork", "-c", "2"), ("-P", "threads", "-c", "2")], ids=str)
def test_workers_and_waiters_outlive_a_restart_and_hold_finished_outcomes(own, pool):
    worker = own.worker(*pool)
    run = own.start(batch(*(call("write", tag=tag, gate="go") for tag in "abcd")), "Done.")
    own.noted("start a", "start b")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(run.result, PATIENCE)
        own.redis.kill()
        own.open("go")
        own.noted("end a", "end b")
        with pytest.raises(RedisUnavailable, match="Start it"):
            run.info()
        own.redis.start()
        assert waiting.result() == "Done."
    assert (own.finish(run).outputs, len(own.ledger), worker.alive) == (list("abcd"), 8, True)


def test_a_request_that_meets_silence_is_tried_on_a_new_connection_before_it_fails(own):
    assert own.app.runs() == []
    own.redis.client.client_pause(5500)  # Longer than one attempt waits.
    run = own.start("Done.")
    assert own.app.runs() == [run]


def test_cut_connections_lose_nothing(own):
    own.add_workers(2)
    run = own.start(
        lambda t: (
            batch(*(call("write", tag=f"{t.turn}.{n}", seconds=0.02) for n in range(4)))
            if t.turn < 5
            else "Done."
        )
    )
    for turn in range(5):
        own.noted(f"start {turn}.0")
        for kind in ("normal", "pubsub"):
            own.redis.client.client_kill_filter(_type=kind)
    own.finish(run)
    assert [made.failure for made in run.calls()] == [None] * 20 and len(own.ledger) == 40


@pytest.mark.parametrize("pool", [(), ("-P", "threads")], ids=str)
def test_a_full_redis_refuses_new_runs_and_finishes_those_it_has(own, pool):
    first = own.worker(*pool)
    run = own.start(
        call("write", tag="a", gate="go"),
        call("big", size=200_000),
        call("write", tag="b", seconds=4),
        "Done.",
    )
    own.noted("start a")
    own.redis.client.config_set("maxmemory", 1)
    with pytest.raises(RedisFull, match="Prune"):
        own.start("Refused.")
    if not pool:  # Our pool can even start on a full Redis.
        first.kill()
        own.worker()
    own.open("go")
    assert own.finish(run).results == ["b"]
    assert "problem It uses" in own.cli("doctor", code=1)
    assert own.app.prune(status="done") == 1


def test_a_worker_that_cannot_subscribe_says_so_until_it_can(own):
    def says():
        return [json.loads(one).get("cannot_subscribe") for one in client.hvals("celeriac:{shop}:claimants")]

    client = own.redis.client
    assert own.app.runs() == []
    client.config_set("maxmemory", 1)
    own.worker()
    until(lambda: says() == [True])
    client.config_set("maxmemory", 0)
    until(lambda: says() == [None])


def test_a_server_that_could_evict_runs_is_refused_at_start(tmp_path):
    with Fleet(tmp_path, ("--maxmemory-policy", "allkeys-lru")) as fleet:
        worker = fleet.worker(wait=False)
        with pytest.raises(ConfigError, match="noeviction"):
            fleet.start("Refused.")
        assert worker.popen.wait(PATIENCE) != 0 and "noeviction" in worker.log


def test_a_server_with_snapshots_works_and_a_restart_pauses_runs_that_could_repeat_a_side_effect(tmp_path):
    with Fleet(tmp_path, ()) as fleet:
        unsafe = fleet.start(call("write", tag="w"), "Done.")
        safe = fleet.start(call("read", tag="r"), "Done.", agent="reader")
        turns = fleet.worker("-Q", "turns")
        until(lambda: unsafe.calls() and safe.calls())
        fleet.redis.client.save()
        fleet.worker()
        fleet.finish(unsafe)
        fleet.redis.kill()
        fleet.redis.start()
        assert safe.result(PATIENCE) == "Done."
        with pytest.raises(RunPaused, match="may have lost writes"):
            unsafe.result(PATIENCE)
        assert fleet.ledger.count("start w") == 1 and "keeps only snapshots" in turns.log
        unsafe.resume()
        assert unsafe.result(PATIENCE) == "Done."


@pytest.mark.parametrize("pool", [(), ("-P", "threads")], ids=str)
def test_tls_with_an_acl_user_works_and_no_password_reaches_a_log(tmp_path, pool):
    key, cert, port = tmp_path / "key", tmp_path / "cert", free_port()
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    ).split()
    subprocess.run([*request, "-keyout", key, "-out", cert], check=True, capture_output=True)
    tls = ("--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no")
    server = RedisServer(tmp_path / "redis", *DURABLE, *tls)
    server.client.execute_command(
        *"ACL SETUSER app on >s3cret@/x ~* &* +@all -@dangerous +info +config|get".split()
    )
    url = f"rediss://app:s3cret%40%2Fx@127.0.0.1:{port}/2?ssl_ca_certs={cert}"
    with Fleet(tmp_path, redis=server, url=url) as fleet:
        worker = fleet.worker("-l", "debug", *pool)
        assert fleet.answer(call("write", tag="w")).results == ["w"]
        assert until(lambda: fleet.app.celery.control.ping(limit=1, timeout=5))
        refused = fleet.cli("runs", "--url", url.replace("s3cret", "s3cretwrong"), code=1)
        assert "refused the user or password" in refused
        assert "s3cret" not in worker.log + refused


def test_a_failover_under_sentinel_repeats_no_side_effect(tmp_path):
    master = RedisServer(tmp_path / "master", *DURABLE, "--repl-diskless-sync-delay", "0")
    replica = RedisServer(tmp_path / "replica", *DURABLE, "--replicaof", "127.0.0.1", master.port)
    port, config = free_port(), tmp_path / "sentinel.conf"
    config.write_text(
        f"port {port}\nbind 127.0.0.1\nrequirepass s3cret\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
        # Sentinel gives a failover up if the replica is slow to answer, and tries again after twice this.
        "sentinel failover-timeout main 5000\n"
    )
    url = f"sentinel://127.0.0.1:{port}/0?master_name=main&sentinel_password=s3cret"
    sentinel = redis.Redis(port=port, password="s3cret")
    with Fleet(tmp_path, redis=master, url=url) as fleet:
        with pytest.raises(RedisUnavailable, match=r"\(no Sentinel answers with a master named 'main'\)"):
            fleet.app.runs()
        fleet.callback(replica.kill)
        until(lambda: master.client.info().get("slave0", {}).get("state") == "online")
        watcher = Process([find_server(), config, "--sentinel"], tmp_path / "sentinel.log")
        fleet.callback(watcher.kill)
        until(
            lambda: (
                listening(port)
                and any(r["master-link-status"] == "ok" for r in sentinel.sentinel_slaves("main"))
            )
        )
        worker = fleet.worker()
        run = fleet.start(
            batch(call("write", tag="a", gate="go"), call("write", tag="b", gate="go")),
            call("write", tag="c"),
            "Done.",
        )
        fleet.noted("start a", "start b")
        master.kill()
        sentinel.sentinel_set("main", "down-after-milliseconds", 1500)
        fleet.open("go")
        fleet.finish(run)
        assert ([made.output for made in run.calls()], len(fleet.ledger), worker.alive) == (
            list("abc"),
            6,
            True,
        )
        watcher.kill()
        replica.kill()
        logged = len(worker.log)
        until(lambda: "No master found" in worker.log[logged:])
        assert "s3cret" not in worker.log


def test_an_unsafe_call_waits_for_the_replicas_and_a_safe_one_does_not(tmp_path):
    with Fleet(tmp_path, (*DURABLE, "--repl-diskless-sync-delay", "0")) as fleet:
        replica = RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", fleet.redis.port)
        fleet.callback(replica.kill)
        until(lambda: fleet.redis.client.info().get("slave0", {}).get("state") == "online")
        run = fleet.start(batch(call("write", tag="w"), call("read", tag="r", seconds=0.3)), "Done.")
        replica.process.signal(signal.SIGSTOP)
        fleet.worker()
        fleet.noted("end r")
        assert "start w" not in fleet.ledger
        replica.process.signal(signal.SIGCONT)
        assert fleet.finish(run).outputs == ["w", "r"]


def test_no_url_a_bad_url_and_a_server_that_is_down_each_name_the_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CELERIAC_URL", raising=False)
    with pytest.raises(ConfigError, match="CELERIAC_URL"):
        Celeriac().runs()
    with pytest.raises(ConfigError, match="percent-encode") as refusal:
        Celeriac(url="redis://user:pass/word@host").runs()
    assert "pass/" not in str(refusal.value)
    with pytest.raises(RedisUnavailable, match="Start it"):
        shop.make(url=f"redis://127.0.0.1:{free_port()}").clerk.start("Hello")


def test_a_scheduled_start_waits_out_a_full_redis(own):
    own.worker().signal(signal.SIGSTOP)
    own.shop.clerk.s(own.script("Done.")).apply_async(task_id="later")
    own.redis.client.config_set("maxmemory", 1)
    own.workers[0].signal(signal.SIGCONT)
    until(lambda: "Redis is full" in own.workers[0].log)
    own.redis.client.config_set("maxmemory", 0)
    assert until(own.app.runs)[0].result(PATIENCE) == "Done."


def test_a_durable_server_that_is_slow_to_load_is_not_taken_for_a_lossy_one(tmp_path):
    slow = ("--key-load-delay", "20", "--loading-process-events-interval-bytes", "1024")
    with Fleet(tmp_path, (*DURABLE, *slow)) as fleet:
        run = fleet.start(call("write", tag="w"), "Done.")
        with fleet.redis.client.pipeline(transaction=False) as filler:
            for number in range(5000):
                filler.set(number, "x")
            filler.execute()
        fleet.redis.kill()
        with concurrent.futures.ThreadPoolExecutor() as threads:
            threads.submit(fleet.redis.start)

            async def inspect_until_loaded():
                while True:
                    with contextlib.suppress(*OUTAGES):
                        return await Server.inspect(await Location(fleet.url, "shop").connect())

            assert engine_loop.wait(inspect_until_loaded()).durable
        assert run.status == "running"


def test_every_step_is_harmless_when_its_batch_is_sent_twice(celeriac_harness, monkeypatch, tmp_path):
    async def lose_the_first_reply(self, connection, ops):
        await send(self, connection, ops)
        return await send(self, connection, ops)

    send, made = OpClient.run, shop.make()
    monkeypatch.setattr(OpClient, "run", lose_the_first_reply)
    monkeypatch.setattr(claims, "_BEAT_EVERY", 0.001)
    monkeypatch.setattr(claims, "_RECONCILE_EVERY", 0)
    monkeypatch.setenv("LEDGER", str(tmp_path))
    writes = [call("write", tag=f"w{n}") for n in range(100)]
    first = batch(*writes, call("helper", prompt="Help."), call("gated", tag="g"))
    scripts = {"Go.": [first, call("sleep", seconds=999), "Done."], "Help.": ["Helped."]}
    harness = celeriac_harness(made.app, lambda t: scripts[t.prompt][t.turn])
    run = made.clerk.start("Go.")
    run.approve(harness.pending(run)[0].id)
    until(lambda: run.calls()[-1].why == "sleep")

    async def cancel_and_send_in_one_batch():
        store = made.app.store
        await asyncio.gather(
            store.runs.cancel(run.id),
            store.runs.send(run.id, [{"type": "text", "text": "Again."}]),
        )

    engine_loop.wait(cancel_and_send_in_one_batch())
    assert run.result(PATIENCE) == run.fork().result(PATIENCE) == "Done."
    assert [made.failure for made in run.calls()] == [None] * 102 + ["cancelled"]
    assert (len((tmp_path / "ledger").read_text().splitlines()), run.usage.turns) == (202, 4)


def test_a_timeout_of_zero_gives_the_answer_of_an_ended_run_even_from_a_slow_server(own):
    own.worker()
    done, waiting = own.start("Done."), own.start(call("gated", tag="g"))
    done.result(PATIENCE)
    own.redis.client.client_pause(300)
    assert done.result(0) == "Done."
    with pytest.raises(TimeoutError, match="It goes on"):
        waiting.result(0)
