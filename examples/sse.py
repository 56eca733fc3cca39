"""A FastAPI service that streams runs as server-sent events. See README.md."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.sse import EventSourceResponse, ServerSentEvent

from celeriac import Celeriac, NotFound, Run

app = Celeriac("chat")
chat = app.agent("chat", system="Be brief.")
api = FastAPI()


async def find_run(run_id: str) -> Run:
    try:
        return await app.arun(run_id)  # Check here that it is this user's.
    except NotFound:
        raise HTTPException(404) from None


@api.post("/runs")
async def start(prompt: Annotated[str, Body(embed=True, pattern=r"\S")]) -> dict[str, str]:
    return {"id": (await chat.astart(prompt)).id}


@api.get("/runs/{run_id}/events", response_class=EventSourceResponse)
async def events(
    run: Annotated[Run, Depends(find_run)], last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterator[ServerSentEvent]:
    async for event in run.aevents(after=last_event_id):
        yield ServerSentEvent(raw_data=event.to_json(), event=event.type, id=str(event.id))
