"""A worker process as Redis knows it: its claims and its heartbeat."""

import asyncio
import contextlib
import itertools
import os
import socket
from typing import Any

from celeriac_workers.engine.channels import Channels
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.jobs import SETTLED, Claim, Verdict
from celeriac_workers.engine.replicas import Replicas
from celeriac_workers.engine.script import Answer
from celeriac_workers.loops import spawn

_BEAT_EVERY = 1.0
_RECONCILE_EVERY = 5


class Claimant:
    def __init__(self, client: OpClient, channels: Channels, worker: str | None) -> None:
        self.id = os.urandom(6).hex()
        self.worker = worker or f"{socket.gethostname()}:{os.getpid()}"
        self.about: dict[str, Any] = {"worker": self.worker}
        """Shown to operators: the queues and the tools that this process serves."""
        self._client, self._channels = client, channels
        self._replicas = Replicas(client)
        self._serial = 0
        # A token is listed from before its claim is asked for, so reconciling cannot miss it.
        self._jobs: dict[str, str] = {}
        self._claims: dict[str, Claim] = {}
        self._heart = spawn(self._beat())

    async def claim(self, job: str, task_id: str) -> Claim | None:
        """None if the job is not there to take: the message was late or doubled."""
        self._serial += 1
        token = f"{self.id}:{self._serial}"
        ref = {"job": job, "holder": self.id, "token": token}
        self._jobs[token] = job
        try:
            args = {**ref, "worker": self.worker, "task": task_id}
            answer = await self._client.call("claim", args, patient=True)
            if answer.refused:
                return None
            claim = self._claims[token] = Claim(ref, answer.value, answer.blobs)
            if not answer.value.get("safe") and not await self._replicas.have(claim):
                claim.stop()
            return claim
        finally:
            if token not in self._claims:
                del self._jobs[token]

    def settle(self, claim: Claim, verdict: Verdict) -> asyncio.Future[Answer] | None:
        """The outcome is kept, and sent again, until Redis has it."""
        answer = None
        if verdict is not SETTLED:
            args = {**claim.ref, "verdict": verdict.fields}
            answer = self._client.call("settle", args, *verdict.blobs, patient=True)
        self._jobs.pop(claim.ref["token"], None)
        self._claims.pop(claim.ref["token"], None)
        return answer

    async def retire(self) -> None:
        """Hand back whatever is still claimed. Without this, the rescuer does it a moment later."""
        await self._client.call("retire", {"holder": self.id})

    async def close(self) -> None:
        self._heart.cancel()
        for claim in list(self._claims.values()):
            claim.stop()
        await self._replicas.close()

    def _stop_claim(self, token: bytes | None) -> None:
        if token:
            # The notice can overtake the answer to the claim; the second look catches that.
            for delay in (0, 0.2):
                asyncio.get_running_loop().call_later(delay, self._stop_if_held, token.decode())

    def _stop_if_held(self, token: str) -> None:
        if claim := self._claims.get(token):
            claim.stop()

    async def _beat(self) -> None:
        connections = 0
        with self._channels.listening(f"holder:{self.id}", self._stop_claim):
            for count in itertools.count():
                args: dict[str, Any] = {
                    "holder": self.id,
                    "about": self.about,
                    "deaf": self._channels.refused,
                }
                reconnected, connections = (
                    connections != self._client.connections_made,
                    self._client.connections_made,
                )
                if reconnected or count % _RECONCILE_EVERY == 0:
                    args |= {"tokens": self._jobs, "serial": self._serial}
                answer = await self._client.call("beat", args, patient=True)
                for token in answer.value.get("stale", ()):
                    self._stop_if_held(token)
                if answer.value.get("unheard"):
                    self._channels.reconnect()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._replicas.count_again(), _BEAT_EVERY)
                await asyncio.sleep(_BEAT_EVERY)
