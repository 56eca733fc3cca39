"""A chat for several tenants: FastAPI, server-sent events and one page. See README.md."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

from celeriac import Celeriac, CeleriacError, Context, NotFound, Run

app = Celeriac("chat")


@app.tool(approval=True, key="order")
def refund(order: int, amount: float, context: Context) -> str:
    """Refund an order, or a part of it."""
    return f"Refunded {amount:g} on order {order} of {context.tenant}."


chat = app.agent("chat", system="Be brief.", tools=[refund], priority=10)
api = FastAPI()
Text = Annotated[str, Body(embed=True, pattern=r"\S")]


def log_in(login: Annotated[str, Cookie()] = "") -> dict[str, Any]:
    """A stub that believes a cookie `user.tenant`. Put your own login here."""
    user, _, tenant = login.partition(".")
    if not (user and tenant):
        raise HTTPException(401, "Log in first.")
    return {"tenant": tenant, "labels": {"user": user}}


Owner = Annotated[dict[str, Any], Depends(log_in)]


async def find_run(run_id: str, owner: Owner) -> Run:
    """Every route gets its run from here. Another user's looks like one that does not exist."""
    try:
        run = await app.arun(run_id)
    except NotFound:
        raise HTTPException(404) from None
    if {"tenant": run.tenant, "labels": run.labels} != owner:
        raise HTTPException(404)
    return run


Own = Annotated[Run, Depends(find_run)]


@api.exception_handler(CeleriacError)
def explain(_: Request, error: CeleriacError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409)


@api.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@api.get("/runs")
async def conversations(owner: Owner) -> list[dict[str, str]]:
    return [{"id": run.id, "prompt": (await run.ainfo()).prompt} for run in await app.aruns(**owner)]


@api.post("/runs")
async def start(prompt: Text, owner: Owner) -> dict[str, str]:
    return {"id": (await chat.astart(prompt, **owner)).id}


@api.get("/runs/{run_id}/opening")
async def opening(run: Own) -> str:
    return (await run.amessages())[0]["content"][0]["text"]


@api.get("/runs/{run_id}/events", response_class=EventSourceResponse)
async def events(run: Own, last_event_id: Annotated[int, Header(ge=0)] = 0) -> AsyncIterator[ServerSentEvent]:
    async for event in run.aevents(after=last_event_id, forever=True):
        yield ServerSentEvent(raw_data=event.to_json(), id=str(event.id))


@api.post("/runs/{run_id}/messages/{message_id}")
async def send(run: Own, message_id: str, prompt: Text) -> None:
    await run.asend(prompt, id=message_id, interrupt=True)


@api.post("/runs/{run_id}/calls/{call_id}/approve")
async def approve(run: Own, call_id: str, edits: dict[str, Any]) -> None:
    await run.aapprove(call_id, arguments=edits, by=run.labels["user"])


@api.post("/runs/{run_id}/calls/{call_id}/deny")
async def deny(run: Own, call_id: str) -> None:
    await run.adeny(call_id, by=run.labels["user"])


@api.post("/runs/{run_id}/stop")
async def stop(run: Own) -> None:
    await run.asend("Stop.", interrupt=True)
