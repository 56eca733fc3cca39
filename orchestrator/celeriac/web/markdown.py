"""Claude's Markdown as HTML: with no raw HTML, no unsafe link and no image."""

import re
from typing import Any

from markdown_it import MarkdownIt
from tornado.escape import xhtml_escape

from celeriac.views.format import printable

_LONGEST = 200_000


def is_safe_link(url: object) -> bool:
    return isinstance(url, str) and bool(re.match(r"https?://|mailto:", url, re.IGNORECASE))


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return is_safe_link(url)


def _with(**attributes: str) -> Any:
    def render(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> Any:
        tokens[at].attrs.pop("style", None)  # The page's policy allows none.
        tokens[at].attrs.update(attributes)
        return renderer.renderToken(tokens, at, options, env)

    return render


_markdown = _Markdown("js-default", {"breaks": True}).disable("image")
_markdown.add_render_rule("link_open", _with(rel="noopener noreferrer nofollow", target="_blank"))
_markdown.add_render_rule("table_open", _with(tabindex="0"))
_markdown.add_render_rule("th_open", _with())
_markdown.add_render_rule("td_open", _with())


def render(text: str) -> str:
    text = printable(text)
    return str(_markdown.render(text)) if len(text) <= _LONGEST else f"<pre>{xhtml_escape(text)}</pre>"
