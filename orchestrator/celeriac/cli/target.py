"""Which app, which Redis and which run a command is about."""

import contextlib
import functools
import os
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from celeriac.errors import ConfigError, InvalidInput

if TYPE_CHECKING:
    from celeriac.app import Celeriac
    from celeriac.runs.run import Run

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@dataclass
class Target:
    spec: str | None
    name: str | None = None

    @functools.cached_property
    def app(self) -> "Celeriac":
        from celeriac.app import Celeriac

        return _load(self.spec) if self.spec else Celeriac(self.name or "celeriac")

    def required(self) -> "Celeriac":
        if not self.spec:
            raise click.UsageError("Name your app with -A module:app, or set CELERIAC_APP.")
        return self.app

    @property
    def is_private(self) -> bool:
        """An attached app's work belongs on its own broker, so it gets no private Redis unasked."""
        return not (self.app.given_url() or self.app.binding.attached)

    def command(self, verb: str, *arguments: str) -> str:
        """Another command on the same app, for hints."""
        flags = ["-A", self.spec] if self.spec else ["--name", self.name] if self.name else []
        return shlex.join(["celeriac", verb, *flags, *arguments])

    @contextlib.contextmanager
    def opened(self, create: bool = False) -> Iterator["Celeriac"]:
        """With no URL, this folder's private Redis runs meanwhile, if it has one or `create` is set."""
        from celeriac.local.redis import FOLDER, private_redis

        if not self.is_private or not (create or Path(FOLDER).is_dir()):
            yield self.app
        else:
            with private_redis(Path(FOLDER)) as url, self.app.connected_to(url):
                yield self.app


def targeted(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that name the app, and passes a `Target` first."""

    @click.option("-A", "--app", envvar="CELERIAC_APP", metavar="MODULE:APP", help="Your Celeriac app.")
    @click.option("--url", help="Redis. Defaults to CELERIAC_URL.")
    @click.option("--name", help="The app's name, if there is no -A.")
    @functools.wraps(command)
    def run(app: str | None, url: str | None, name: str | None, **arguments: Any) -> None:
        if url:
            os.environ["CELERIAC_URL"] = url
        target = Target(click.get_current_context().find_root().params.get("app") or app, name)
        command(target, **arguments)

    return run


def find_run(app: "Celeriac", given: str) -> "Run[Any]":
    """By its id, or by the start of it."""
    from celeriac.inputs import check_id
    from celeriac_workers.loops import engine_loop

    given = check_id(given.strip())
    return app.run(one_of(given, engine_loop.wait(app.store.listing.ids_from(given, 5)), "runs"))


def one_of(given: str, matches: list[str], plural: str) -> str:
    if len(matches) > 1 and given not in matches:
        raise InvalidInput(f"{given!r} fits several {plural}: {', '.join(matches[:5])}. Give more of the id.")
    return matches[0] if len(matches) == 1 else given


def _load(spec: str) -> "Celeriac":
    import importlib

    from celeriac.app import Celeriac

    path, _, attribute = spec.partition(":")
    name = path.removeprefix("./").removesuffix(".py").replace("/", ".")
    sys.path.insert(0, os.getcwd())
    try:
        # A Django project's package names its settings, and its models need them loaded.
        if "." in name:
            importlib.import_module(name.partition(".")[0])
        if os.environ.get("DJANGO_SETTINGS_MODULE"):
            importlib.import_module("django").setup()
        module = importlib.import_module(name)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
            raise ConfigError(f"{name} cannot be imported.\n{_own_frames(error)}") from None
        raise ConfigError(
            f"There is no module {name!r} here. Run this in its folder, with -A module:app."
        ) from None
    apps = {key: value for key, value in vars(module).items() if type(value) is Celeriac}
    if attribute in apps or (not attribute and len(apps) == 1):
        return apps[attribute or min(apps)]
    choices = " or ".join(f"-A {name}:{key}" for key in apps) or "-A with the module that makes `Celeriac()`"
    raise ConfigError(f"{spec!r} does not name one Celeriac app. Use {choices}.")


def _own_frames(error: Exception) -> str:
    """The traceback, without the frames of Python's importer and of Celeriac."""
    ours = tuple(sys.modules[package].__path__[0] for package in ("celeriac", "celeriac_workers"))
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [
        f for f in shown.stack if "importlib" not in f.filename and not f.filename.startswith(ours)
    ]
    return "".join(shown.format()).rstrip()


def whose(command: Callable[..., None]) -> Callable[..., None]:
    """The options `tenant` and `labels`."""

    def read(_: object, __: object, given: tuple[str, ...]) -> dict[str, str]:
        from celeriac.views.typed import read_labels

        return read_labels(given) if given else {}

    labels = click.option("--label", "labels", metavar="NAME=VALUE", multiple=True, callback=read)
    return click.option("--tenant")(labels(command))
