"""A workflow with async activities and 1,000 slots, on the development server with SQLite.

The caller is the worker's own process, so that workflows start eagerly. The conversation is in Redis.
"""

import asyncio
import contextlib
import functools
import json
import os
import sys
import uuid
from datetime import timedelta

import redis.asyncio
import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import servers, work

LIMIT = {"start_to_close_timeout": timedelta(minutes=10)}
SLOTS = {"max_concurrent_activities": 1000, "max_concurrent_local_activities": 1000}
store = functools.cache(
    lambda: redis.asyncio.Redis.from_url(os.environ["CONVERSATIONS"], max_connections=1000)
)


@activity.defn
async def ask(prompt: str | None, outputs: list[int]) -> dict:
    key = activity.info().workflow_id
    messages, content = (work.opening(prompt), None) if prompt else json.loads(await store().get(key))
    messages += work.answered(content, outputs) if content else []
    content = await work.ask_async(work.async_client(), messages)
    await store().set(key, json.dumps([messages, content]))
    return {"values": work.values(content), "text": content[-1].get("text")}


@activity.defn
async def echo(value: int) -> int:
    return value


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, prompt: str, local: bool) -> str:
        execute = functools.partial(
            workflow.execute_local_activity if local else workflow.execute_activity, **LIMIT
        )
        elsewhere = {"task_queue": "tools"} if servers.APART else {}
        reply = await execute(ask, args=[prompt, []])
        while reply["values"]:
            outputs = await asyncio.gather(*(execute(echo, value, **elsewhere) for value in reply["values"]))
            reply = await execute(ask, args=[None, outputs])
        return reply["text"]


@contextlib.contextmanager
def serve_workflow(folder, start, connect=None, **worker):
    """`start` gives `execute_workflow` its arguments for a prompt."""
    with servers.temporal(folder) as address, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        client = runner.run(Client.connect(address, **connect or {}))

        async def begin():
            serving = Worker(
                client, task_queue="q", workflow_runner=UnsandboxedWorkflowRunner(), **SLOTS, **worker
            )
            return await serving.__aenter__()

        async def run_all(prompts):
            options = {"task_queue": "q", "request_eager_start": True}
            return await asyncio.gather(
                *(client.execute_workflow(**start(p), id=uuid.uuid4().hex, **options) for p in prompts)
            )

        serving = runner.run(begin())
        with servers.python(folder, __name__, address) if servers.APART else contextlib.nullcontext():
            yield lambda prompts: runner.run(run_all(prompts))
        runner.run(serving.shutdown())
        runner.run(work.async_client().close())


@contextlib.contextmanager
def serve(folder, local=False):
    def start(prompt):
        return {"workflow": Agent.run, "args": [prompt, local]}

    with (
        servers.redis(folder, "everysec") as os.environ["CONVERSATIONS"],
        serve_workflow(folder, start, workflows=[Agent], activities=[ask, echo]) as run_all,
    ):
        yield run_all


serve_locally = functools.partial(serve, local=True)


async def serve_tools(address):
    await Worker(await Client.connect(address), task_queue="tools", activities=[echo], **SLOTS).run()


if __name__ == "__main__":
    uvloop.run(serve_tools(sys.argv[1]))
