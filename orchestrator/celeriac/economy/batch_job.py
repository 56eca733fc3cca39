"""A batch's job. Each attempt takes one step (submit, poll, deliver), and waits in Redis for the next."""

import contextlib
from collections.abc import Callable, Mapping

import msgspec

from celeriac.claude import params as parameters
from celeriac.claude.batches import BatchApi, Result
from celeriac.claude.client import Claude, NoClient
from celeriac.claude.prices import Price, Tariff
from celeriac.store import batches
from celeriac.store.batches import BatchClaim
from celeriac.store.run_store import RunStore
from celeriac.turn.setup import Setup
from celeriac_workers import telemetry
from celeriac_workers.engine.schema import place_of
from celeriac_workers.engine.verdicts import Again, Lost, Returned, Verdict

_SOONEST, _LATEST = 0.25, 60
_CLOCKS_DIFFER = 600
_LISTED_WITHIN, _BYTES_A_SECOND = 10, 1_000_000
_RESULTS_AT_ONCE, _BYTES_AT_ONCE = 50, 2_000_000
_MAY_HAVE_BEEN_MADE = (408, 500, 502, 503, 504)
_DONE = Returned(b"null")


async def attend(
    claude: Claude,
    store: RunStore,
    prices: Mapping[str, Price],
    setup_of: Callable[[str], Setup | None],
    claim: BatchClaim,
) -> Verdict:
    import anthropic

    batch = claim.grant.batch
    if not await store.batches.has_undelivered(claim):
        return _DONE
    try:
        api = BatchApi(await claude.endpoint(batch.tenant), list(filter(None, batch.betas.split(","))))
        return await _Job(api, store, Tariff(batch.model, prices), setup_of(batch.agent), claim).step()
    except batches.Stale:
        return Lost()
    except (anthropic.AnthropicError, NoClient, OSError) as error:
        claude.forget_client(batch.tenant)
        note = f"the API fails it with {getattr(error, 'status_code', None) or type(error).__name__}"
        telemetry.log.warning("The batch %s is tried again: %s", claim.job, note)
        return Again(min(2 ** min(claim.grant.failures, 10) / 2, _LATEST), note)


class _Job:
    def __init__(
        self, api: BatchApi, store: RunStore, tariff: Tariff, setup: Setup | None, claim: BatchClaim
    ) -> None:
        self._api, self._store, self._tariff, self._setup = api, store.batches, tariff, setup
        self._claim, self._batch = claim, claim.grant.batch
        self._prefix = f"{place_of(claim.job)[0]}-"
        self._age = (claim.grant.now - (self._batch.tried_at or claim.grant.now)) / 1000

    def _later(self, note: str) -> Again:
        return Again(min(max(self._age / 10, _SOONEST), _LATEST), note, counts=False)

    async def step(self) -> Verdict:
        if self._batch.api_id:
            return await self._poll(self._batch.api_id)
        return (
            self._batch.tried_at and await self._recover(self._batch.tried_at / 1000)
        ) or await self._submit()

    async def _submit(self) -> Verdict:
        import anthropic

        requests = {}
        for place, body in (await self._store.requests(self._claim)).items():
            if b'"mcp_servers":' in body and self._setup:
                body = msgspec.json.encode(parameters.from_store(body.decode(), self._setup.params))
            requests[f"{self._prefix}{place}"] = body
        if not requests:
            return _DONE
        await self._store.note_try(self._claim, len(requests))
        try:
            api_id = await self._api.create(requests)
        except anthropic.APIStatusError as error:
            if error.status_code not in _MAY_HAVE_BEEN_MADE:
                await self._store.note_try(self._claim, None)
            if error.status_code >= 500 or error.status_code in (408, 409, 429):
                raise
            said = error.body if isinstance(error.body, dict) else {"error": {"message": error.message}}
            return await self._give_the_rest(Result("errored", error=said, status=error.status_code))
        await self._store.record(self._claim, api_id)
        return Again(_SOONEST, f"it is {api_id} at the API", counts=False)

    async def _recover(self, tried_at: float) -> Verdict | None:
        """Nobody heard whether the last request made a batch. None if it surely has not.

        A listed batch shows only its size until it has ended, and then its results show whose it is.
        """
        patience = _LISTED_WITHIN + self._batch.bytes / _BYTES_A_SECOND
        is_open = self._age < patience
        async for listed in self._api.made_between(
            tried_at - _CLOCKS_DIFFER, tried_at + patience + _CLOCKS_DIFFER
        ):
            if sum(listed["request_counts"].values()) != self._batch.count:
                continue
            if listed["processing_status"] != "ended":
                is_open = True
            elif listed.get("results_url") and await self._is_ours(listed["id"]):
                await self._store.record(self._claim, listed["id"])
                return await self._deliver(listed["id"])
        return self._later("it may have been submitted, and is being looked for") if is_open else None

    async def _is_ours(self, api_id: str) -> bool:
        async with contextlib.aclosing(self._api.results(api_id)) as lines:
            async for line in lines:
                return line.custom_id.startswith(self._prefix)
        return False

    async def _poll(self, api_id: str) -> Verdict:
        import anthropic

        try:
            found = await self._api.get(api_id)
        except anthropic.NotFoundError:
            return await self._give_the_rest(Result("lost"))
        if found["processing_status"] == "ended":
            return await (
                self._deliver(api_id) if found["results_url"] else self._give_the_rest(Result("lost"))
            )
        if found["processing_status"] == "in_progress" and self._batch.dropped * 2 >= self._batch.size:
            await self._api.cancel(api_id)
        return self._later(f"it is {api_id} at the API")

    async def _deliver(self, api_id: str) -> Verdict:
        results, size = [], 0
        async for line in self._api.results(api_id):
            message = line.result.message or {}
            usage = message and self._tariff.tally(
                message["usage"] | {"service_tier": "batch"}, message["model"]
            )
            place, reply = int(line.custom_id.removeprefix(self._prefix)), msgspec.json.encode(line.result)
            results.append(batches.Result(place, usage, reply))
            size += len(reply)
            if len(results) == _RESULTS_AT_ONCE or size > _BYTES_AT_ONCE:
                await self._store.deliver(self._claim, results)
                results, size = [], 0
        await self._store.deliver(self._claim, results)
        return await self._give_the_rest(Result("lost"))

    async def _give_the_rest(self, result: Result) -> Verdict:
        places, reply = range(self._batch.size), msgspec.json.encode(result)
        for at in places[::_RESULTS_AT_ONCE] if await self._store.has_undelivered(self._claim) else ():
            some = places[at : at + _RESULTS_AT_ONCE]
            await self._store.deliver(self._claim, [batches.Result(place, {}, reply) for place in some])
        return _DONE
