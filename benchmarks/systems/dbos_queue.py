"""Async workflows on PostgreSQL, with tools on a queue, polling every 10 ms.

The caller is the executor's own process, which spares each job one trip through a queue.
"""

import asyncio
import contextlib
import functools
import os
import shutil
import subprocess

import anthropic
from dbos import DBOS

from benchmarks import servers, work
from celeriac.testing.waiting import wait_until

POLL = 0.01


@functools.cache
def claude():
    return anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())


@DBOS.step()
async def ask(messages):
    return await work.ask_async(claude(), messages)


@DBOS.step()
async def echo(value):
    return value


@DBOS.workflow()
async def queued_echo(value):
    return value


@DBOS.workflow()
async def agent(prompt, queued):
    messages = work.opening(prompt)
    while values := work.values(content := await ask(messages)):
        if queued:
            handles = [await DBOS.enqueue_workflow_async("tools", queued_echo, value) for value in values]
            outputs = [await handle.get_result(polling_interval_sec=POLL) for handle in handles]
        else:
            outputs = await asyncio.gather(*(echo(value) for value in values))
        messages += work.answered(content, outputs)
    return content[-1]["text"]


@contextlib.contextmanager
def postgres(folder):
    port, data = servers.free_port(), folder / "postgres"
    data.mkdir()
    user = {"cwd": "/"}
    if os.getuid() == 0:  # PostgreSQL refuses to run as root.
        folder.chmod(0o755)
        shutil.chown(data, "nobody")
        user["user"] = "nobody"
    subprocess.run(
        ["initdb", "-D", data, "-U", "bench", "-A", "trust"], check=True, capture_output=True, **user
    )
    with servers.process(
        folder, "postgres", "-D", data, "-p", port, "-h", "127.0.0.1", "-k", "", port=port, **user
    ):
        wait_until(lambda: "ready to accept" in (folder / "log").read_text(), "PostgreSQL")
        yield f"postgresql://bench@127.0.0.1:{port}/bench"


@contextlib.contextmanager
def serve(folder, queued=True):
    async def run_all(prompts):
        return await asyncio.gather(*(agent(prompt, queued) for prompt in prompts))

    with postgres(folder) as url, asyncio.Dispatcher() as runner:
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

        async def launch():
            DBOS.launch()
            if queued:
                await asyncio.to_thread(DBOS.register_queue, "tools", polling_interval_sec=POLL)

        runner.run(launch())
        yield lambda prompts: runner.run(run_all(prompts))
        runner.run(claude().close())
        DBOS.destroy()
