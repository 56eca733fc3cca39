"""What `run.events()` yields. To add an event: declare it here, and emit it from `store/lua/`."""

from typing import Any, ClassVar, Literal

import msgspec


class _Event(msgspec.Struct, tag_field="type", kw_only=True):
    id: int = 0
    """Counts from 1 within a run. Pass the last one seen as `after=` to go on from there."""
    at: int
    """Milliseconds since 1970."""
    run_id: str | None = None
    """Set on a sub-agent's event, which then has the `id` of the last event of the run that is followed."""

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class StatusChanged(_Event, tag="status"):
    type: ClassVar[Literal["status"]] = "status"
    status: str
    reason: str | None = None


class Text(_Event, tag="text"):
    """A piece of the reply that is streaming."""

    type: ClassVar[Literal["text"]] = "text"
    text: str


class Thinking(_Event, tag="thinking"):
    """A piece of Claude's thinking, where the request asks the API to show it."""

    type: ClassVar[Literal["thinking"]] = "thinking"
    text: str


class Citation(_Event, tag="citation"):
    """A source of the text that follows, in the API's form."""

    type: ClassVar[Literal["citation"]] = "citation"
    citation: dict[str, Any]


class ServerTool(_Event, tag="server_tool"):
    """Claude has called one of the API's own tools or, with `done`, has its result."""

    type: ClassVar[Literal["server_tool"]] = "server_tool"
    call_id: str
    name: str
    arguments: Any = None
    done: bool = False


class Discarded(_Event, tag="discarded"):
    """Drop the text and the calls seen since the last `Reply` was stored: they will be sent anew."""

    type: ClassVar[Literal["discarded"]] = "discarded"


class Reply(_Event, tag="reply"):
    """The reply is whole and stored."""

    type: ClassVar[Literal["reply"]] = "reply"
    turn: int
    stop_reason: str
    calls: int


class Message(_Event, tag="message"):
    """Someone called `send`."""

    type: ClassVar[Literal["message"]] = "message"
    text: str


class CallEvent(_Event, kw_only=True):
    call_id: str
    name: str


class CallQueued(CallEvent, tag="call_queued"):
    type: ClassVar[Literal["call_queued"]] = "call_queued"
    arguments: Any = None


class CallStarted(CallEvent, tag="call_started"):
    type: ClassVar[Literal["call_started"]] = "call_started"
    worker: str
    attempt: int


class CallProgress(CallEvent, tag="call_progress"):
    type: ClassVar[Literal["call_progress"]] = "call_progress"
    message: str


class CallWaiting(CallEvent, tag="call_waiting"):
    type: ClassVar[Literal["call_waiting"]] = "call_waiting"
    why: str
    arguments: Any = None
    child: str | None = None
    """The run that it waits for."""
    sub_agent: str | None = None
    sub_run: str | None = None
    """The agent and the run, if the call is a sub-agent's."""


class CallEnded(CallEvent, tag="call_ended"):
    type: ClassVar[Literal["call_ended"]] = "call_ended"
    failure: str | None = None


class ItemEnded(_Event, tag="item_ended"):
    """One of a map's items, and the map's figures with it."""

    type: ClassVar[Literal["item_ended"]] = "item_ended"
    index: int
    status: str
    done: int
    failed: int
    total: int
    usd: float
    seconds_left: int


Event = (
    StatusChanged
    | Text
    | Thinking
    | Citation
    | ServerTool
    | Discarded
    | Reply
    | Message
    | CallQueued
    | CallStarted
    | CallProgress
    | CallWaiting
    | CallEnded
    | ItemEnded
)
_decoder: Any = msgspec.json.Decoder(Event)


def read(position: int, stored: bytes) -> Event:
    event: Event = _decoder.decode(stored)
    event.id = position
    return event
