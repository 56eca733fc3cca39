"""Calling an agent's `notify=` signature. Redis makes this job when a run ends or needs a person."""

from typing import Any

import msgspec
from kombu.utils import json as celery_json

from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.verdicts import Failed, Returned, Verdict
from celeriac_workers.telemetry import log_failure

NAME = "celeriac.notify"


def freeze(signature: Any) -> str:
    return str(celery_json.dumps(dict(signature.s() if hasattr(signature, "s") else signature)))


def notify(celery: Any, is_sent: bool, claim: Claim[Any]) -> Verdict:
    """Unless it `is_sent` to the broker, the task runs here."""
    notice = msgspec.json.decode(claim.grant.input)
    try:
        signature = celery.signature(celery_json.loads(notice["signature"]))
        (signature.apply_async if is_sent else signature.apply)((claim.scope, notice["status"]))
    except Exception as error:
        log_failure(f"The notice of run {claim.scope}", error)
        return Failed(repr(error), type(error).__name__, retry=True)
    return Returned(b"null")
