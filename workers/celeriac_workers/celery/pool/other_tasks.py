"""Tasks that are not jobs: the user's own, and starts. Redis keeps each message until its task is done
with it."""

from collections.abc import Callable
from typing import Any

from kombu.transport.virtual import Base64, Message

from celeriac_workers.engine.intake import Intake, Taken
from celeriac_workers.loops import engine_loop


class OtherTask:
    """One such message. To kombu it is also the channel that the message came by. For any thread."""

    no_ack_consumers = None

    def __init__(self, intake: Intake, taken: Taken, payload: dict[str, Any]) -> None:
        self._intake, self._taken = intake, taken
        self.message = Message(payload, channel=self)
        self.id: str | None = self.message.headers.get("id")
        self.on_release: Callable[[], object] = lambda: None

    def free_slot(self) -> None:
        engine_loop.soon(self._intake.free, self._taken.slots)

    def start(self) -> None:
        engine_loop.soon(self._intake.started, self._taken.token)

    def release(self, put_back: bool = False) -> None:
        self.on_release()
        engine_loop.soon(self._intake.release, self._taken.token, put_back)

    def decode_body(self, body: Any, encoding: str | None = None) -> Any:
        return Base64().decode(body) if encoding == "base64" else body

    def basic_ack(self, _: str, multiple: bool = False) -> None:
        self.release()

    def basic_reject(self, _: str, requeue: bool = False) -> None:
        self.release(put_back=requeue)
