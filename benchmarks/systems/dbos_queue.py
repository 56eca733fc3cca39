"""Async workflows on PostgreSQL, with tools on a queue that is polled every 10 ms, or else as steps.

The caller is the executor's own process, which spares each job one trip through a queue.
"""

import asyncio
import contextlib
import functools
import sys

import uvloop
from dbos import DBOS

from benchmarks import servers, work

POLL = 0.01


@DBOS.step()
async def ask(messages):
    return await work.ask_async(work.async_client(), messages)


@DBOS.step()
async def echo(value):
    return value


@DBOS.workflow(name="queued_echo")
async def queued_echo(value):
    return value


@DBOS.workflow(name="agent")
async def agent(prompt, queued):
    messages = work.opening(prompt)
    while values := work.values(content := await ask(messages)):
        if queued:
            handles = await asyncio.gather(
                *(DBOS.enqueue_workflow_async("tools", queued_echo, v) for v in values)
            )
            outputs = [await handle.get_result(polling_interval_sec=POLL) for handle in handles]
        else:
            outputs = await asyncio.gather(*(echo(value) for value in values))
        messages += work.answered(content, outputs)
    return content[-1]["text"]


async def launch(url, name, queues):
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "log_level": "ERROR",
            "executor_id": name,
            "application_version": "1",
        }
    )
    DBOS.listen_queues(queues)
    DBOS.launch()
    await asyncio.to_thread(DBOS.register_queue, "tools", polling_interval_sec=POLL)


@contextlib.contextmanager
def serve(folder, queued=True):
    async def run_all(prompts):
        return await asyncio.gather(*(agent(prompt, queued) for prompt in prompts))

    with servers.Postgres() as postgres, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(launch(postgres.url, "caller", ["tools"] * (queued and not servers.APART)))
        with servers.python(folder, __name__, postgres.url) if servers.APART else contextlib.nullcontext():
            yield lambda prompts: runner.run(run_all(prompts))
        runner.run(work.async_client().close())
        DBOS.destroy()


serve_as_steps = functools.partial(serve, queued=False)


async def serve_tools(url):
    await launch(url, "tools", ["tools"])
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve_tools(sys.argv[1]))
