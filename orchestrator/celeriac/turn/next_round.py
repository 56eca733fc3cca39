"""The chord that a turn sends: its calls, and the turn that follows them."""

import contextlib
from collections.abc import Iterable

from celery import chord, group

from celeriac.store.run_store import RunStore
from celeriac.store.schema import new_id
from celeriac.store.turns import TurnClaim
from celeriac_workers.celery.canvas import Draft
from celeriac_workers.engine.schema import Kind, Member


class NextRound(contextlib.ExitStack):
    def __init__(self, store: RunStore, claim: TurnClaim) -> None:
        super().__init__()
        self._canvas, self._claim = store.connections.canvas, claim
        self._draft: Draft | None = None

    def send(self, members: Iterable[tuple[Member, bytes]], early: bool = False) -> str:
        """Open the round with these calls, or add them. Unless they are `early`, they go out once the turn
        is stored."""
        claim, config = self._claim, self._claim.grant.config
        draft = self._draft = self._draft or self.enter_context(self._canvas.draft(claim, new_id()))
        draft.early = early
        calls = [draft.signature(member, given) for member, given in members]
        next_turn = draft.signature(
            Member(name=claim.name, kind=Kind.TURN, queue=config.queue, safe=True, limits=config.limits)
        )
        chord(group(calls), next_turn, app=draft, task_id=draft.id).apply_async()
        return draft.id

    def start_over(self) -> None:
        """The calls that were sent early are dropped."""
        self._draft = None
