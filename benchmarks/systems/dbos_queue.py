"""Async workflows on PostgreSQL, with tools on a queue, polling every 10 ms.

The caller is the executor's own process, which spares each job one trip through a queue.
"""

import asyncio
import contextlib
import functools

import anthropic
from dbos import DBOS

from benchmarks import servers, work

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
def serve(folder, queued=True):
    async def run_all(prompts):
        return await asyncio.gather(*(agent(prompt, queued) for prompt in prompts))

    with servers.Postgres() as postgres, asyncio.Runner() as runner:
        DBOS(config={"name": "bench", "system_database_url": postgres.url, "log_level": "ERROR"})

        async def launch():
            DBOS.launch()
            if queued:
                await asyncio.to_thread(DBOS.register_queue, "tools", polling_interval_sec=POLL)

        runner.run(launch())
        yield lambda prompts: runner.run(run_all(prompts))
        runner.run(claude().close())
        DBOS.destroy()
