"""MCP, the SDK's own tools and clients, async callers, tracing and the pytest fixture."""

import asyncio
import base64
import json
import logging
import os
import signal
import subprocess
import sys
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import anthropic
import httpx2
import pytest
from celery import Celery
from mcp import StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from celeriac import Celeriac, ConfigError, LogIds, sleep
from celeriac.testing import Reply, batch, call
from celeriac.testing.stream import frame
from support.fleet import PATIENCE, until
from support.servers import Process, clean_env, free_port, listening

STDIO = StdioServerParameters(command=sys.executable, args=["-m", "support.mcp_server"], env=clean_env())


def ask(harness, agent, reply):
    harness.claude.script = [reply, "Done."]
    agent.start("Go.").result(PATIENCE)
    return harness.claude.requests[-1]


def use_mcp_tools(harness, agent):
    request = ask(
        harness,
        agent,
        batch(
            call("t_math_add", a=1, b=2),
            call("t_math_add", a="x"),
            call("t_broken"),
            call("t_picture"),
            call("t_pid"),
            call("t_pid"),
        ),
    )
    added, invalid, broken, _, *pids = request.outputs
    assert (
        added == 3 and "Invalid arguments" in invalid and "No such record." in broken and pids[0] == pids[1]
    )
    assert request.tool_results[0]["content"][-1]["type"] == "image"
    return int(pids[0])


def test_mcp_over_stdio_is_reused_and_restored_after_a_crash(celeriac_harness):
    app = Celeriac()
    agent = app.agent("a", tools=[app.mcp(STDIO, prefix="t_")])
    harness = celeriac_harness(app, [])
    first = use_mcp_tools(harness, agent)
    os.kill(first, signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{first}"))
    assert use_mcp_tools(harness, agent) != first


@pytest.mark.parametrize("way", ["auth", "headers", "transport"])
def test_mcp_over_http_with_a_token_is_restored_after_a_restart(celeriac_harness, tmp_path, way):
    app, port, pids = Celeriac(), free_port(), set()
    url, headers = f"http://127.0.0.1:{port}/mcp", {"Authorization": "Bearer t0"}
    if way == "transport":
        url = streamable_http_client(url, http_client=httpx2.AsyncClient(headers=headers))
    given = {"auth": {"auth": "t0"}, "headers": {"headers": headers}}.get(way, {})
    agent = app.agent("a", tools=[app.mcp(url, prefix="t_", **given)])
    harness = celeriac_harness(app, [])
    with pytest.raises(ConfigError, match=r"ConnectError|connect"):
        agent.start("Go.")
    for _ in range(2):
        server = Process([sys.executable, "-m", "support.mcp_server", port], tmp_path / "log", clean_env())
        try:
            server.wait_for(lambda: listening(port), "the MCP server")
            pids.add(use_mcp_tools(harness, agent))
            assert ask(harness, agent, call("t_token")).results == ["Bearer t0"]
        finally:
            server.kill()
        down = ask(harness, agent, call("t_pid")).results[0]
        assert "did not run" in down and "Group" not in down
    assert len(pids) == 2


def test_mcp_schemas_are_mapped_and_its_data_is_kept(celeriac_harness):
    app = Celeriac()
    agent = app.agent("a", tools=[app.mcp(STDIO)])
    finds = [call("find", _filter=7, top="3"), call("find", id="a", top=None), call("find")]
    each = {"name": "find", "each": {"argument": "id", "from": "names"}}
    harness = celeriac_harness(app, [batch(*finds, call("names"), call("voicemail")), batch(each), "Done."])
    agent.start("Go.").result(PATIENCE)
    _, first, second = harness.claude.requests
    mapped, forgiven, neither, names, voicemail = first.outputs
    assert (mapped, forgiven, names) == ({"$filter": "7", "top": 3}, {"id": "a"}, ["a", "b"])
    assert "Invalid arguments" in neither and [item["output"]["id"] for item in second.outputs[0]] == names
    assert voicemail["data"] == {"from": "Ada"} and "60,000 bytes of audio/wav" in voicemail["content"][1]


@pytest.mark.parametrize(("trusted", "outcome"), [(True, "survived"), (False, "outcome is unknown")])
def test_an_mcp_servers_hints_count_only_if_it_is_trusted(celeriac_harness, tmp_path, trusted, outcome):
    app = Celeriac()
    agent = app.agent("a", tools=[app.mcp(STDIO, trusted=trusted)])
    assert (
        outcome
        in ask(celeriac_harness(app, []), agent, call("die_once", mark=str(tmp_path / "mark"))).results[0]
    )


def test_beta_tools_work_unchanged(celeriac_harness):
    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)

    @anthropic.beta_async_tool(name="shout")
    async def upper(text: str) -> str:
        """Shout."""
        return text.upper()

    app = Celeriac()
    agent = app.agent("a", tools=[add, app.tool(upper, read_only=True)])
    request = ask(celeriac_harness(app, []), agent, batch(call("add", a="1", b=2), call("shout", text="hi")))
    assert request.outputs == ["3", "HI"] and request.body["tools"][0] == add.to_dict()
    assert add.call({"a": 2, "b": 2}) == "4"


def aws_frame(event):
    """One message of AWS's binary event stream."""
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    named = {b":event-type": b"chunk", b":message-type": b"event"}
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + len(value).to_bytes(2) + value for name, value in named.items()
    )
    message = (len(headers) + len(payload) + 16).to_bytes(4) + len(headers).to_bytes(4)
    message += zlib.crc32(message).to_bytes(4) + headers + payload
    return message + zlib.crc32(message).to_bytes(4)


CLOUDS = {
    "bedrock": (
        lambda url: anthropic.AsyncAnthropicBedrock(
            base_url=url, aws_region="us-east-1", aws_access_key="a", aws_secret_key="b"
        ),
        aws_frame,
    ),
    "sync bedrock": (
        lambda url: anthropic.AnthropicBedrock(
            base_url=url, aws_region="us-east-1", aws_access_key="a", aws_secret_key="b"
        ),
        aws_frame,
    ),
    "vertex": (
        lambda url: anthropic.AsyncAnthropicVertex(
            base_url=url, region="global", project_id="p", access_token="t"
        ),
        frame,
    ),
}


@pytest.mark.parametrize("cloud", CLOUDS)
def test_partner_clouds_get_their_own_paths_betas_and_cache_markers(tmp_path, monkeypatch, cloud):
    make_client, encode = CLOUDS[cloud]
    seen = []

    class Cloud(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(
                (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["content-length"]))))
            )
            events = [
                {"type": "message_start", "message": {"usage": {"input_tokens": 1_000_000}}},
                {
                    "type": "content_block_start",
                    "index": 0,
                    "content_block": {"type": "text", "text": "Hello."},
                },
                {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"".join(map(encode, events)))

    monkeypatch.delenv("CELERIAC_URL", raising=False)
    with HTTPServer(("127.0.0.1", 0), Cloud) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        app = Celeriac(client=lambda: make_client(f"http://127.0.0.1:{server.server_port}"))
        agent = app.agent(
            "a", model="global.anthropic.claude-opus-5-6" if "bedrock" in cloud else "claude-opus-5-6"
        )
        with app.local(folder=tmp_path):
            run = agent.start("Hi.")
            assert (run.result(PATIENCE), run.usage.usd) == ("Hello.", 4)
        server.shutdown()
    [(path, headers, body)] = seen
    assert path.endswith(
        "claude-opus-5-6/invoke-with-response-stream"
        if "bedrock" in cloud
        else "claude-opus-5-6:streamRawPredict"
    )
    assert "compact-2026-01-12" in (
        body["anthropic_beta"] if "bedrock" in cloud else headers["anthropic-beta"]
    )
    assert "cache_control" not in body and "cache_control" in body["messages"][-1]["content"][-1]


@pytest.mark.slow
def test_a_thousand_async_callers_share_a_few_connections(own):
    own.worker()
    before, released = len(own.redis.client.client_list()), []
    prompt = own.script(Reply("Done.", hold=lambda: released))

    async def main():
        runs = await asyncio.gather(*(own.shop.reader.astart(prompt) for _ in range(20)))
        waiting = asyncio.gather(*(run.aresult(PATIENCE) for run in runs * 50))
        while len(own.redis.client.pubsub_channels("*:status:*")) < 20:
            await asyncio.sleep(0.01)
        assert len(own.redis.client.client_list()) < before + 10
        released.append(True)
        assert await waiting == ["Done."] * 1000
        assert [event.type async for event in runs[0].aevents()][-1] == "status"

    asyncio.run(main())


def test_one_trace_runs_from_the_caller_through_turns_and_calls_with_no_content(own):
    (own.folder / "traced.py").write_text("""
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from support.shop import app
provider = TracerProvider()
lines = export.ConsoleSpanExporter(out=open("spans", "a"), formatter=lambda span: span.to_json(None) + "\\n")
provider.add_span_processor(export.SimpleSpanProcessor(lines))
trace.set_tracer_provider(provider)
""")
    own.spec = "traced:app"
    own.worker("-Q", "turns")
    own.worker("-Q", "tools")
    prompt = own.script(batch(call("echo", value="private"), call("fail", message="private")), "private")
    own.cli("run", "clerk", prompt)
    text = (own.folder / "spans").read_text()
    spans = [json.loads(line) for line in text.splitlines()]
    ours = {span["name"]: span for span in spans if "gen_ai.conversation.id" in span["attributes"]}
    assert ours.keys() == {
        "invoke_agent clerk",
        "chat claude-opus-5-6",
        "execute_tool echo",
        "execute_tool fail",
    }
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert sum(span["name"].startswith("chat") for span in spans) == 2
    assert ours["execute_tool fail"]["attributes"]["error.type"] == "KeyError"
    assert ours["chat claude-opus-5-6"]["attributes"]["gen_ai.usage.input_tokens"] > 0
    assert "private" not in text and prompt not in text


def test_log_records_carry_the_run_and_call_ids(celeriac_harness, caplog):
    def chatty() -> None:
        logging.getLogger("mine").warning("hello")

    app = Celeriac()
    agent = app.agent("a", tools=[chatty])
    celeriac_harness(app, [call("chatty"), "Done."])
    caplog.handler.addFilter(LogIds())
    run = agent.start("Go.")
    run.result(PATIENCE)
    assert [(r.run_id, r.call_id) for r in caplog.records if r.name == "mine"] == [
        (run.id, run.calls()[0].id)
    ]


def test_the_fixture_kills_a_worker_in_mid_call_and_skips_a_sleep(celeriac_harness, tmp_path):
    def charge() -> None:
        with open(tmp_path / "charged", "a") as file:
            file.write("x")
        signal.pause()

    app = Celeriac()
    agent = app.agent("a", tools=[charge, sleep])
    harness = celeriac_harness(app, [call("charge"), call("sleep", seconds=86400), "Done."], killable=True)
    run = agent.start("Go.")
    harness.kill_worker(when=lambda: (tmp_path / "charged").exists() and (tmp_path / "charged").read_text())
    harness.skip_sleep(run)
    assert (run.result(PATIENCE), run.calls()[0].failure, (tmp_path / "charged").read_text()) == (
        "Done.",
        "unknown",
        "x",
    )


def test_the_fixture_uses_neither_the_apps_broker_nor_its_history(celeriac_harness, tmp_path):
    celery, told = Celery(broker="redis://127.0.0.1:1", set_as_current=False), []

    @celery.task(name="page", shared=False)
    def page(run_id, status):
        told.append(status)

    app = Celeriac("own", celery=celery, history=f"sqlite:///{tmp_path}/real.db")
    agent = app.agent("a", notify=page.s())
    celeriac_harness(app, ["Done."])
    assert agent.start("Go.", id="named").result(PATIENCE) == "Done."
    assert until(lambda: told) == ["done"] and not (tmp_path / "real.db").exists()


def test_a_private_redis_leaves_a_folders_own_files_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("CELERIAC_URL", raising=False)
    (tmp_path / ".gitignore").write_text("mine")
    with Celeriac().local(folder=tmp_path) as app:
        assert app.count() == 0
    assert sorted(os.listdir(tmp_path)) == [".celeriac", ".gitignore"]
    assert (tmp_path / ".gitignore").read_text() == "mine"


def test_a_type_checker_sees_a_tools_signature_and_the_output_type(tmp_path):
    (tmp_path / "user.py").write_text("""
from celeriac import Celeriac
app = Celeriac()
@app.tool(read_only=True)
def search(query: str) -> list[str]: return []
class Report: ...
reveal_type(search)
reveal_type(app.agent("a", output=Report).start("x").result())
reveal_type(app.agent("b").start("x").result())
""")
    # Without the libraries behind it, which take mypy half a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-celeriac.*,celeriac_workers.*]\nfollow_imports = silent\n"
    )
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    revealed = [
        line.partition("Revealed type is ")[2].replace("builtins.", "")
        for line in said.splitlines()
        if "Revealed" in line
    ]
    assert revealed == ['"def (query: str) -> list[str]"', '"user.Report"', '"str"'], said
