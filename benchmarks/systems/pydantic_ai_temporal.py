"""Pydantic AI on Temporal, as its docs set it up, with parallel calls. For the program, its code mode."""

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai_harness import CodeMode
from temporalio import workflow

from benchmarks import refunds, work
from benchmarks.systems.temporal import serve_workflow

agents = {}


async def echo(value: int) -> int:
    return value


@workflow.defn
class Loop:
    @workflow.run
    async def run(self, prompt: str) -> str:
        agent = agents["programmer" if prompt == work.PROGRAM else "echoer"]
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output


def serve(folder):
    model = AnthropicModel(
        work.REQUEST["model"], provider=AnthropicProvider(anthropic_client=work.async_client())
    )
    code_mode = CodeMode(max_tool_calls=2000, resource_limits={"max_suspensions": 100_000})
    for name, tools, more in (
        ("echoer", [echo], []),
        ("programmer", [refunds.customers, refunds.orders, refunds.refund], [code_mode]),
    ):
        agents[name] = Agent(model, name=name, tools=tools, capabilities=[*more, TemporalDurability()])
    return serve_workflow(
        folder,
        lambda prompt: {"workflow": Loop.run, "arg": prompt},
        {"plugins": [PydanticAIPlugin()]},
        workflows=[Loop],
        plugins=[AgentPlugin(agent) for agent in agents.values()],
    )
