"""Celery's message format on kombu's Redis transport, written without their per-message cost.

A test holds these messages equal to the ones that Celery itself writes.
"""

import itertools
import os
from typing import Any

import msgspec

from celeriac_workers.loops import PerProcess

_encode = msgspec.json.encode
_tags = PerProcess(lambda: map(f"{os.urandom(8).hex()}-{{}}".format, itertools.count()))


def envelope(body: Any, headers: dict[str, Any], exchange: str, routing_key: str, **properties: Any) -> bytes:
    properties["delivery_info"] = {"exchange": exchange, "routing_key": routing_key}
    properties["delivery_tag"] = next(_tags.get())
    return _encode(
        {
            "headers": headers,  # First, with the id first in it: `fetch.lua` reads no further.
            "body": _encode(body).decode(),
            "content-encoding": "utf-8",
            "content-type": "application/json",
            "properties": {"priority": 0, "body_encoding": "utf-8", **properties},
        }
    )


def task_message(signature: Any, origin: str) -> bytes:
    headers, embedded = task_parts(signature, origin)
    body, queue = [(), signature["kwargs"], embedded], signature["options"]["queue"]
    return envelope(body, headers, "", queue, correlation_id=headers["id"], reply_to="", delivery_mode=2)


def task_parts(signature: Any, origin: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its headers, and the canvas that it carries."""
    options = signature["options"]
    task_id = options["task_id"]
    headers = {
        "id": task_id,
        "task": signature["task"],
        "lang": "py",
        "shadow": options["shadow"],
        "eta": None,
        "expires": None,
        "group": options.get("group_id"),
        "group_index": options.get("group_index"),
        "retries": 0,
        "timelimit": [options.get("time_limit"), options.get("soft_time_limit")],
        "root_id": options["root_id"],
        "parent_id": options["parent_id"],
        "argsrepr": options["argsrepr"],
        "kwargsrepr": options["kwargsrepr"],
        "origin": origin,
        "ignore_result": True,
        "replaced_task_nesting": 0,
        "stamped_headers": None,
        "stamps": {},
    }
    return headers, {"callbacks": None, "errbacks": None, "chain": None, "chord": options.get("chord")}
