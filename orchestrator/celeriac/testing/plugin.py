"""The pytest plugin. It is loaded in every project that has Celeriac, so its imports wait for use."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from celeriac.app import Celeriac
    from celeriac.testing.harness import Harness
    from celeriac.testing.script import Script


@pytest.fixture(scope="session")
def celeriac_redis(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a private Redis. The app's own URL is never used."""
    from celeriac.local.redis import private_redis

    with private_redis(tmp_path_factory.mktemp("celeriac")) as url:
        yield url


@pytest.fixture
def celeriac_harness(celeriac_redis: str) -> Iterator[Callable[..., "Harness"]]:
    """Call it with an app and a script. Each test starts with no runs."""
    import redis

    from celeriac.testing.harness import Harness

    started: list[Harness] = []
    with redis.Redis.from_url(celeriac_redis) as client:
        client.flushall()
    with contextlib.ExitStack() as stack:

        def start(app: "Celeriac", script: "Script", *, killable: bool = False) -> Harness:
            started.append(stack.enter_context(Harness(app, script, celeriac_redis, killable)))
            return started[-1]

        yield start
    if rejected := [reason for harness in started for reason in harness.claude.rejected]:
        pytest.fail(f"The scripted Claude refused a request: {rejected[0]}")
