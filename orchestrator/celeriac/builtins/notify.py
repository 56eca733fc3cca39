"""Calling an agent's `notify=` signature. Redis makes this job when a run ends or needs a person."""

from typing import Any

import msgspec
from kombu.utils import json as celery_json

from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.verdicts import Failed, Returned, Verdict

NAME = "celeriac.notify"


def freeze(signature: Any) -> str:
    return str(celery_json.dumps(dict(signature.s() if hasattr(signature, "s") else signature)))


def notify(celery: Any, claim: Claim[Any]) -> Verdict:
    notice = msgspec.json.decode(claim.grant.input)
    try:
        celery.signature(celery_json.loads(notice["signature"])).apply_async((claim.scope, notice["status"]))
    except Exception as error:
        return Failed(repr(error), type(error).__name__, retry=True)
    return Returned(b"null")
