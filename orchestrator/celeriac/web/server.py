"""Starting the real Flower with our pages in it. Only this file, `base.py` and `flowers_pages.py` use its
internals."""

import atexit
import contextlib
import logging
import signal
from collections.abc import Sequence
from pathlib import Path

import click
import prometheus_client
from flower import command, urls
from flower.app import Flower
from tornado import template
from tornado.options import options
from tornado.web import StaticFileHandler, url

from celeriac.app import Celeriac
from celeriac.errors import ConfigError
from celeriac.web import flowers_pages
from celeriac.web.base import is_loopback
from celeriac.web.metrics import RunMetrics
from celeriac.web.pages.calls import CallAttachment, CallData
from celeriac.web.pages.run import RunPage
from celeriac.web.pages.runs import RunList
from celeriac_workers.loops import engine_loop

_HERE = Path(__file__).parent
# In each of these templates of Flower's, what follows this mark is our file of that name in `flower/`.
_ADDITIONS = {
    "navbar.html": '<ul class="app-nav navbar-nav">',
    "task.html": '<div class="detail-actions">',
    "base.html": """<script src="{{ static_url('js/flower.js') }}"></script>""",
}


class _Templates(template.Loader):
    """Ours, then Flower's, with our additions."""

    def _create_template(self, name: str) -> template.Template:
        ours = _HERE / "templates" / name
        text = (ours if ours.exists() else Path(self.root) / name).read_text(encoding="utf-8")
        if mark := _ADDITIONS.get(name):
            text = text.replace(
                mark, mark + (_HERE / "templates" / "flower" / name).read_text(encoding="utf-8")
            )
        return template.Template(text, name=name, loader=self)


def serve(app: Celeriac, flags: Sequence[str]) -> None:
    if unknown := [flag for flag in flags if not command.is_flower_option(flag)]:
        raise ConfigError(
            f"Flower has no option {unknown[0].partition('=')[0]!r}. Write options as --port=5555."
        )
    command.apply_env_options()
    command.apply_options("celeriac flower", flags)
    options.address = options.address or "127.0.0.1"
    if (options.unix_socket or not is_loopback(options.address)) and not (options.basic_auth or options.auth):
        raise ConfigError(
            "Runs hold private data, so Flower needs a login off loopback. Add --basic-auth=user:password."
        )
    command.extract_settings()
    command.setup_logging()
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # It warns whenever no worker is up yet.
    engine_loop.wait(app.store.fleet.server())

    for at, given in enumerate(urls.handlers):
        rule = given if isinstance(given, url) else url(*given)
        if page := flowers_pages.REPLACEMENTS.get(rule.target):
            urls.handlers[at] = url(rule.regex, page, name=rule.name)
    urls.handlers[:0] = [
        url(r"/runs", RunList, name="runs"),
        url(r"/run/(.+)", RunPage, name="run"),
        url(r"/call/([0-9a-f]+-\d+)/(in|out|traceback)", CallData, name="call"),
        url(r"/call/([0-9a-f]+-\d+)/attachment/(\d{1,6})", CallAttachment, name="attachment"),
        url(r"/celeriac/(.+)", StaticFileHandler, {"path": str(_HERE / "static")}, name="asset"),
    ]
    templates = _Templates(urls.settings["template_path"], namespace={"run_of": flowers_pages.run_of})
    flower = Flower(
        capp=app.celery, options=options, celeriac=app, template_loader=templates, **urls.settings
    )
    prometheus_client.REGISTRY.register(RunMetrics(app))
    try:
        port = flower.start_http_server()
    except OSError as error:
        raise ConfigError(
            f"Flower cannot listen on port {options.port} ({error.strerror}). Choose another with --port."
        ) from None
    atexit.register(flower.stop)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scheme = "https" if flower.ssl_options else "http"
    click.echo(
        f"Flower: {options.unix_socket or f'{scheme}://{options.address}:{port}'}{flower.reverse_url('runs')}"
    )
    with contextlib.suppress(KeyboardInterrupt):
        flower.start()
