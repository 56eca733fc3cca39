"""An app whose options are made to collide, for the stateful test. Each tag starts with its tool's group."""

from types import SimpleNamespace

from celeriac import Budget, Celeriac, Context, sleep
from support.shop import note, task

MOST_AT_ONCE = {"pair": 2, "tenantA": 1, "tenantB": 1, "late": 2}
MOST_AT_ONCE |= {f"key{key}{tenant}": 1 for key in "AB" for tenant in "AB"}
RATE = 20
UNSAFE = ("plain", "pair", "tenant", "keyed", "keyed_gated", "gated", "late")
FEW_TURNS = 6


def make(url=None):
    app = Celeriac("shop", url)
    options = {
        "plain": {},
        "read": {"read_only": True},
        "pair": {"concurrency": 2},
        "paced": {"rate": f"{RATE}/s", "idempotent": True},
        "tenant": {"concurrency": 1, "per": "tenant"},
        "keyed": {"key": lambda tag: tag[:4]},
        "keyed_gated": {"key": lambda tag: tag[:4], "approval": True, "concurrency": 1},
        "gated": {"approval": True},
        "late": {"timeout": 0.05, "concurrency": 2, "on_lost": "ask"},
    }
    for name, given in options.items():
        app.tool(task, name=name, **given)

    @app.tool(retries=1)
    def flaky(context: Context, tag: str) -> str:
        note(f"tried {tag}")
        if context.attempt == 1:
            raise ConnectionError("not yet")
        return tag

    @app.tool
    def webhook(context: Context, tag: str) -> str:
        return context.defer()

    app.before_call(lambda call: None)
    app.after_call(lambda call: None)
    tools = [*options, flaky, webhook, sleep]
    helper = app.agent("helper", tools=tools, concurrency=4)
    app.tool(helper, concurrency=3)
    return SimpleNamespace(
        app=app,
        clerk=app.agent("clerk", tools=[*tools, helper]),
        thrifty=app.agent("thrifty", tools=[*tools, helper], budget=Budget(turns=FEW_TURNS)),
    )


app = make().app
