"""A workflow with async activities and 1,000 slots, on the development server with SQLite."""

import asyncio
import contextlib
import functools
import sys
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import servers, work

LIMIT = {"start_to_close_timeout": timedelta(minutes=10)}
SETTINGS = (
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    "history.transferProcessorMaxPollRPS=10000",  # Without it, each turn waits some 200 ms.
)


@functools.cache
def claude():
    import anthropic

    return anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())


@activity.defn
async def ask(messages: list) -> list:
    return await work.ask_async(claude(), messages)


@activity.defn
async def echo(value: int) -> int:
    return value


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, prompt: str) -> str:
        messages = work.opening(prompt)
        while values := work.values(content := await workflow.execute_activity(ask, messages, **LIMIT)):
            outputs = await asyncio.gather(
                *(workflow.execute_activity(echo, value, **LIMIT) for value in values)
            )
            messages += work.answered(content, outputs)
        return content[-1]["text"]


async def run_worker(address):
    client, unsandboxed = await Client.connect(address), UnsandboxedWorkflowRunner()
    await Worker(
        client,
        task_queue="q",
        workflows=[Agent],
        activities=[ask, echo],
        max_concurrent_activities=1000,
        workflow_runner=unsandboxed,
    ).run()


@contextlib.contextmanager
def serve(folder):
    port = servers.free_port()
    command = [
        "temporal",
        "server",
        "start-dev",
        "--headless",
        "--ip",
        "127.0.0.1",
        "--port",
        port,
        "--log-level",
        "error",
    ]
    command += [
        "--db-filename",
        folder / "db",
        "--sqlite-pragma",
        "journal_mode=WAL",
        "--sqlite-pragma",
        "synchronous=NORMAL",
    ]
    command += [part for setting in SETTINGS for part in ("--dynamic-config-value", setting)]
    address = f"127.0.0.1:{port}"
    with servers.process(folder, *command, port=port), asyncio.Runner() as runner:
        client = runner.run(Client.connect(address))

        async def run_all(prompts):
            return await asyncio.gather(
                *(client.execute_workflow(Agent.run, p, id=uuid.uuid4().hex, task_queue="q") for p in prompts)
            )

        with servers.python(folder, __name__, address):
            yield lambda prompts: runner.run(run_all(prompts))


if __name__ == "__main__":
    asyncio.run(run_worker(sys.argv[1]))
