import contextlib
import gc
import os
import shutil

import pytest
from benchmarks.servers import Postgres
from hypothesis import HealthCheck, settings

from support.fleet import Fleet, differences

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# On a busy disk one fsync can take seconds, and a Redis that syncs each write then looks dead. What a
# killed process had written stays in memory just as well.
if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 * 10**9:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def pytest_collection_finish():
    """Else each full collection walks pandas, Django and the rest, and stops the model for seconds."""
    gc.freeze()


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("shared")) as fleet:
        fleet.add_workers(2)
        yield fleet


@pytest.fixture
def fleet(_shared):
    """Two workers that tests share, and must leave alive."""
    _shared.claude.rejected.clear()
    yield _shared
    _shared.audit()
    assert _shared.claude.rejected == []
    assert not any("Traceback" in worker.log or "failed in Redis" in worker.log for worker in _shared.workers)


@pytest.fixture
def own(tmp_path):
    """A Redis and a model of the test's own, with no worker yet."""
    with Fleet(tmp_path) as fleet:
        yield fleet
        assert fleet.claude.rejected == []


@pytest.fixture
def celeriac_harness(celeriac_harness, celeriac_redis):
    """The plugin's fixture, followed by the audit."""
    names = []
    yield lambda app, *args, **options: names.append(app.name) or celeriac_harness(app, *args, **options)
    assert [differences(name, celeriac_redis) for name in names] == [[]] * len(names)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        for fleet in (value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Fleet)):
            report.sections += [(worker.name, worker.log[-3000:]) for worker in fleet.workers[-3:]]
    return report


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    quiet = "gpu quic background-networking component-update sync".split()
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[f"--disable-{name}" for name in quiet]
        )


@pytest.fixture
def visit(browser):
    """Opens a page as someone who confirms what they are asked. No script may fail, or reach another host."""
    problems = []
    with contextlib.ExitStack() as stack:

        def visit(url, user="ann", **options):
            login = {"username": user, "password": "pw"}
            page = stack.enter_context(browser.new_context(http_credentials=login, **options)).new_page()
            page.on("pageerror", lambda error: problems.append(error))
            page.on(
                "request",
                lambda r: r.url.startswith(("http://127.0.0.1", "data:", "chrome")) or problems.append(r),
            )
            page.confirms, page.asked = True, []
            page.on(
                "dialog",
                lambda d: (page.asked.append(d.message), d.accept() if page.confirms else d.dismiss()),
            )
            page.goto(url)
            return page

        yield visit
    assert problems == []


@pytest.fixture
def postgres():
    if not shutil.which("initdb"):
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server
