"""Waiting for a condition, and never for a time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 30) -> T:
    began = time.monotonic()
    while not (found := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"Waited {timeout} s for {what}.")
        time.sleep(min(0.01 + waited / 10, 0.1))  # Looking takes CPU from what is waited for.
    return found
