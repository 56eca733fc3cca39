"""A worker process as Redis knows it: its claims and its heartbeat."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import msgspec

from celeriac_workers.engine import ops, pieces
from celeriac_workers.engine.channels import Channels
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.op import MOST_BLOBS, with_blobs
from celeriac_workers.engine.ops import ClaimRef as ClaimRef
from celeriac_workers.engine.ops import Grant as Grant
from celeriac_workers.engine.replicas import Replicas
from celeriac_workers.engine.schema import Kind, Member
from celeriac_workers.engine.verdicts import Failed, Returned, Verdict
from celeriac_workers.errors import OpFailed
from celeriac_workers.loops import spawn
from celeriac_workers.telemetry import log_once

G = TypeVar("G", bound=Grant, covariant=True)
_BEAT_EVERY = 1.0
_RECONCILE_EVERY, _IDLE_BEAT_EVERY = 5.0, 10.0
_SLICE_BYTES = 2_000_000


class Claim(Generic[G]):
    """The right to run a job, until it is settled or taken away."""

    def __init__(self, claimant: "Claimant", ref: ClaimRef, grant: G) -> None:
        self.claimant, self.ref, self.grant = claimant, ref, grant
        self.job, self.scope, self.name = ref.job, grant.scope, grant.name
        self.stopped = False
        self._on_stop: list[Callable[[], object]] = []

    def stop(self) -> None:
        """The job was cancelled, timed out or given to another worker."""
        if not self.stopped:
            self.stopped = True
            for callback in self._on_stop:
                callback()

    def on_stop(self, callback: Callable[[], object]) -> None:
        """From any thread. The callback may be called twice."""
        self._on_stop.append(callback)
        if self.stopped:
            callback()

    def wait_stopped(self, timeout: float | None) -> bool:
        event = threading.Event()
        self.on_stop(event.set)
        try:
            return event.wait(timeout)
        finally:
            with contextlib.suppress(ValueError):
                self._on_stop.remove(event.set)

    def forget_callbacks(self) -> None:
        """They refer back to the call, which would keep its result in memory until the next collection."""
        self._on_stop = []


class Claimant:
    """Lives on the engine loop. `about` is shown to operators: what this process serves."""

    def __init__(
        self,
        client: OpClient,
        channels: Channels,
        replicas: Replicas,
        worker: str | None,
        about: dict[str, Any],
        grant_types: Mapping[Kind, type[Grant]],
    ) -> None:
        self.id = os.urandom(6).hex()
        self.worker = worker or f"{socket.gethostname()}:{os.getpid()}"
        self._about = msgspec.json.encode({"worker": self.worker, **about})
        self._client, self._channels = client, channels
        self._heart = client.another()  # So that no large batch can hold a heartbeat up.
        self._replicas = replicas
        self._uploading = asyncio.Lock()
        self._decoders = {kind: msgspec.json.Decoder(grant_types.get(kind, Grant)).decode for kind in Kind}
        self._serial = 0
        self._reserved_from: int | None = None
        # A token is listed from before its claim is asked for until Redis has its verdict, so
        # reconciling cannot take it for forgotten.
        self._tokens: dict[str, str] = {}
        self._claims: dict[str, Claim[Any]] = {}
        self._shortcuts: dict[str, bool] = {}
        self._has_news = asyncio.Event()
        self._beating = spawn(self._beat())

    def claim(self, job: str, task_id: str, then: Callable[[Claim[Any] | None], object]) -> None:
        """`then` gets None if the job is not there to take: the message was late or doubled."""

        def on_answer(answer: ops.Claimed | BaseException | None) -> None:
            del self._tokens[token]
            if isinstance(answer, OpFailed):
                log_once(str(answer))
            claim = (
                self.adopt(token, answer.granted, iter(answer.blobs))
                if isinstance(answer, ops.Claimed)
                else None
            )
            self.when_safe(claim, then) if claim else then(None)

        self._serial += 1
        token = f"{self.id}:{self._serial}"
        self._tokens[token] = ""
        self._client.send(ops.claim(job=job, token=token, worker=self.worker, task=task_id), on_answer)

    def reserve_tokens(self, count: int) -> int:
        """For a step that may use the `count` serials after the one returned, until `release_tokens`."""
        self._reserved_from, self._serial = self._serial, self._serial + count
        return self._reserved_from

    def release_tokens(self) -> None:
        self._reserved_from = None

    def adopt(self, token: str, granted: ops.Granted | None, blobs: Iterator[bytes]) -> Claim[Any] | None:
        """Take on a token that Redis has given out. With nothing `granted` it holds a message, until
        `forget`."""
        self._tokens[token] = ""
        if granted is None:
            return None
        try:
            grant = with_blobs(self._decoders[granted.kind], granted.grant, granted.blob_names, blobs)
        except msgspec.ValidationError as error:
            log_once(f"Job {granted.job} has damaged data in Redis: {error}")
            self.forget(token)
            return None
        self._tokens[token] = granted.job
        self._claims[token] = Claim(self, ClaimRef(granted.job, token), grant)
        return self._claims[token]

    def forget(self, token: str) -> None:
        self._tokens.pop(token, None)

    def when_safe(self, claim: Claim[Any], then: Callable[[Claim[Any]], object]) -> None:
        """Call `then` once a failover could not make Redis forget that an unsafe job has begun."""
        if claim.grant.safe or self._replicas.none:
            then(claim)
        else:
            spawn(self._await_replicas(claim, then))

    def announce(self, shortcuts: dict[str, bool]) -> None:
        """For each shortcut whose queue this worker serves, whether it takes from it."""
        if shortcuts != self._shortcuts:
            self._shortcuts = shortcuts
            self._has_news.set()

    def decline(self, job: str) -> None:
        """This process has no code for the job."""
        self._client.send(ops.decline(job=job))

    def revoke(self, job: str) -> None:
        self._client.send(ops.revoke(job=job))

    def open_round(
        self, claim: Claim[Any], round_id: str, body: Member, members: list[tuple[Member, bytes]], early: bool
    ) -> None:
        """Open a round as the claim's draft, or add to it. In slices, each of which fits a step."""
        first = size = 0
        for at, (_, given) in enumerate(members, 1):
            size += len(given)
            if at == len(members) or at - first == MOST_BLOBS or size > _SLICE_BYTES:
                rules, inputs = map(list, zip(*members[first:at], strict=True))
                self._client.send(
                    ops.open_round(
                        claim=claim.ref, round=round_id, body=body, members=rules, inputs=inputs, early=early
                    )
                )
                first, size = at, 0

    def settle(self, claim: Claim[Any], verdict: Verdict, then: Callable[[], object] | None = None) -> None:
        """The verdict is kept, and sent again, until Redis has it. `then` is called once it has."""
        if type(verdict) is Returned and verdict.is_large:
            spawn(self._upload(claim, verdict, then))
        else:
            self._send_verdict(claim, verdict, then)

    async def settled(self) -> None:
        """Wait until Redis has every verdict that was handed in."""
        async with self._uploading:
            await self._client.call(ops.ping())

    async def close(self) -> None:
        """Hand back whatever is still claimed. Without this, the rescuer does it a moment later."""
        self._beating.cancel()
        for claim in list(self._claims.values()):
            claim.stop()
        await self._heart.close()
        await self._client.call(ops.retire(claimant=self.id), patient=False)

    async def _await_replicas(self, claim: Claim[Any], then: Callable[[Claim[Any]], object]) -> None:
        if not await self._replicas.have(claim.ref):
            claim.stop()
        then(claim)

    async def _upload(self, claim: Claim[Any], verdict: Returned, then: Callable[[], object] | None) -> None:
        """One piece at a time in the whole process, so other ops never wait behind more than that."""
        final: Verdict = verdict
        values: dict[Literal["out", "media"], bytes] = {"out": verdict.output, "media": verdict.media}
        async with self._uploading:
            try:
                for name, value in values.items():
                    for number, piece in enumerate(pieces.after_the_first(value), 1):
                        await self._client.call(
                            ops.store_piece(claim=claim.ref, value=name, number=number, piece=piece)
                        )
            except OpFailed as error:
                final = _not_stored(error)
            self._send_verdict(claim, final, then)

    def _send_verdict(self, claim: Claim[Any], verdict: Verdict, then: Callable[[], object] | None) -> None:
        token = claim.ref.token

        def on_answer(answer: object) -> None:
            if isinstance(answer, OpFailed):
                log_once(str(answer))
                if type(verdict) is Returned:
                    return self._send_verdict(claim, _not_stored(answer), then)
            self.forget(token)
            if then:
                then()

        self._tokens[token] = ""
        self._claims.pop(token, None)
        claim.forget_callbacks()
        if op := verdict.op(token):
            self._client.send(op, on_answer)
        else:
            on_answer(None)

    def _stop_claim(self, token: bytes | None) -> None:
        if token is None:  # While it had no subscription, the process may have been given up.
            return self._has_news.set()
        # The notice can overtake the answer to the claim; the second look catches that.
        for delay in (0, 0.2):
            asyncio.get_running_loop().call_later(delay, self._stop_if_held, token.decode())

    def _stop_if_held(self, token: str) -> None:
        if claim := self._claims.get(token):
            claim.stop()

    async def _beat(self) -> None:
        """An idle process has nothing to lose, and its subscription shows that it lives."""
        connections, told_all_at, misses = -1, 0.0, 0
        with self._channels.listening(f"claimant:{self.id}", self._stop_claim):
            while True:
                before, connections = (
                    connections,
                    self._client.connections_made + self._heart.connections_made,
                )
                pause = _RECONCILE_EVERY if self._tokens else _IDLE_BEAT_EVERY
                in_full = (
                    self._has_news.is_set() or before != connections or time.monotonic() > told_all_at + pause
                )
                if in_full:
                    told_all_at = time.monotonic()
                    self._has_news.clear()
                if in_full or self._tokens or misses or self._channels.refused:
                    misses = 0 if await self._send_beat(in_full) else misses + 1
                if misses and misses % 2 == 0:  # The master has moved, and the subscription cannot tell.
                    self._channels.reconnect()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), _BEAT_EVERY)

    async def _send_beat(self, in_full: bool) -> bool:
        """Whether Redis sees the subscription."""
        beat = partial(ops.beat, claimant=self.id, cannot_subscribe=self._channels.refused)
        if in_full:
            serial = self._serial if self._reserved_from is None else self._reserved_from
            beat = partial(
                beat, about=self._about, tokens=self._tokens, serial=serial, shortcuts=self._shortcuts
            )
        try:
            answer = await self._heart.call(beat())
        except OpFailed as error:
            log_once(str(error))
            return True
        for token in answer.stale:
            self._stop_if_held(token)
        return answer.subscribed


def _not_stored(error: OpFailed) -> Failed:
    return Failed(f"The tool did run, but its result cannot be stored. {error}.", "UnusableResult")
