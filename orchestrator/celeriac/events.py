"""What `run.events()` yields. To add an event: declare it here, and emit it from `store/lua/`."""

from typing import Any

import msgspec


class Event(msgspec.Struct, tag_field="type", kw_only=True):
    id: int = 0
    """Counts from 1 within a run. Pass the last one seen as `after=` to go on from there."""
    at: int
    """Milliseconds since 1970."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class StatusChanged(Event, tag="status"):
    status: str
    reason: str | None = None


class Text(Event, tag="text"):
    """A piece of the reply that is streaming."""

    text: str


class Discarded(Event, tag="discarded"):
    """Drop the text and the calls seen since the last `Reply` was stored: they will be sent anew."""


class Reply(Event, tag="reply"):
    """The reply is whole and stored."""

    turn: int
    stop_reason: str
    calls: int


class Message(Event, tag="message"):
    """Someone called `send`."""

    text: str


class CallEvent(Event, kw_only=True):
    call_id: str
    name: str


class CallQueued(CallEvent, tag="call_queued"):
    pass


class CallStarted(CallEvent, tag="call_started"):
    worker: str
    attempt: int


class CallProgress(CallEvent, tag="call_progress"):
    message: str


class CallWaiting(CallEvent, tag="call_waiting"):
    why: str
    sub_agent: str | None = None
    sub_run: str | None = None
    """The agent and the run, if the call is a sub-agent's."""


class CallEnded(CallEvent, tag="call_ended"):
    failure: str | None = None


_decoder: Any = msgspec.json.Decoder(
    StatusChanged
    | Text
    | Discarded
    | Reply
    | Message
    | CallQueued
    | CallStarted
    | CallProgress
    | CallWaiting
    | CallEnded
)


def read(position: int, stored: bytes) -> Event:
    event: Event = _decoder.decode(stored)
    event.id = position
    return event
