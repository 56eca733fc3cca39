"""What every page of ours has: Flower's login, and guards that hold even with no login."""

import base64
import ipaddress
from collections.abc import Coroutine
from typing import Any, TypeVar

from flower.views import BaseHandler
from tornado import web

from celeriac.app import Celeriac
from celeriac.errors import CeleriacError, Conflict, InvalidInput, NotFound
from celeriac.views import format
from celeriac.web import markdown
from celeriac_workers.loops import engine_loop

T = TypeVar("T")
_POLICY = (
    "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Page(BaseHandler):
    @property
    def app(self) -> Celeriac:
        app: Celeriac = self.settings["celeriac"]
        return app

    @property
    def read_only(self) -> bool:
        return bool(self.application.options.read_only)

    @property
    def user(self) -> str:
        if self.application.options.basic_auth:
            return (
                base64.b64decode(self.request.headers["Authorization"].split()[1]).decode().partition(":")[0]
            )
        return self.current_user if isinstance(self.current_user, str) else "flower"

    def set_default_headers(self) -> None:
        # Not Flower's, which can open a page to every origin.
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", _POLICY)

    def prepare(self) -> None:
        options = self.application.options
        # A web page can point a name of its own at 127.0.0.1, and then read what is served there.
        if not (options.basic_auth or options.auth or is_loopback(self.request.host_name)):
            raise web.HTTPError(403, "Without a login, runs are served only at localhost. Add --basic-auth.")

    def check_xsrf_cookie(self) -> None:
        # Flower skips this when there is no login.
        if self.request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise web.HTTPError(403, "Cross-site request forbidden")
        web.RequestHandler.check_xsrf_cookie(self)

    def text(self, name: str) -> str:
        """Unescaped: templates escape it, once."""
        return str(self.get_argument(name, "", escape=False))

    def number(self, name: str) -> int | None:
        given = self.text(name)
        return int(given) if given.isdecimal() and len(given) < 10 else None

    def listed_in(self, header: str) -> list[str]:
        return str(self.request.headers.get(header, "")).split()

    async def fetch(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await engine_loop.wait_async(work)
        except CeleriacError as error:
            status = {NotFound: 404, Conflict: 409, InvalidInput: 400}.get(type(error), 503)
            raise web.HTTPError(status, "%s", str(error)) from error

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        """Our script shows the text of an error beside the button."""
        error = kwargs.get("exc_info", (None, None))[1]
        if "X-Live" in self.request.headers and status_code != 401 and isinstance(error, web.HTTPError):
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.finish(error.get_message() or self._reason)
        else:
            super().write_error(status_code, **kwargs)

    def get_template_namespace(self) -> dict[str, Any]:
        return {
            **super().get_template_namespace(),
            "fmt": format,
            "markdown": markdown.render,
            "read_only": self.read_only,
        }
