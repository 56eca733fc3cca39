"""The SDK's own tool runner: one process, and nothing is stored."""

import asyncio
import contextlib

import anthropic

from benchmarks import work


@anthropic.beta_async_tool
async def batch_tool(invocations: list[dict]) -> str:
    """Run several calls."""
    return work.results([invocation["arguments"]["value"] for invocation in invocations])


@contextlib.contextmanager
def serve(folder):
    client = work.async_client()

    async def run_one(prompt):
        request = work.REQUEST | {"tools": [batch_tool], "messages": work.opening(prompt), "stream": True}
        request["thread"] = False  # The scripted model holds no conversation between requests.
        return (await client.beta.messages.tool_runner(**request).until_done()).content[-1].text

    async def run_all(prompts):
        return await asyncio.gather(*map(run_one, prompts))

    with asyncio.Runner() as runner:
        yield lambda prompts: runner.run(run_all(prompts))
        runner.run(client.close())
