"""Django's database connections around an async tool. Celery's own signals see only the worker's thread."""

import sys
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def isolated(call: Awaitable[T]) -> Awaitable[T]:
    return _as_a_request(call) if "django.db" in sys.modules else call


async def _as_a_request(call: Awaitable[T]) -> T:
    """As under ASGI: its queries get a thread of their own, and so a connection that ends with the call."""
    from asgiref.sync import ThreadSensitiveContext, sync_to_async
    from django.conf import settings
    from django.db import connections

    if not settings.configured:
        return await call
    async with ThreadSensitiveContext():
        try:
            return await call
        finally:
            await sync_to_async(connections.close_all)()
