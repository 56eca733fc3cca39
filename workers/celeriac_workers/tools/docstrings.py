"""A docstring's parameter list goes into the schema. All the rest is the tool's description."""

import inspect
import re
from typing import Any

import docstring_parser

_TITLE = r"(?:Args|Arguments|Params|Parameters|Keyword Args|Keyword Arguments)"
_LISTS = re.compile(
    rf"^{_TITLE}:[ ]*(?:\n+[ ]+.*)+"  # Google's style: all that is indented below the title.
    rf"|^Parameters\n-+(?:\n[\w*, ]+(?::.*)?$(?!\n-+$)|\n+[ ]+.*|\n+\w+ ?:.*(?=\n[ ]))+"  # NumPy's.
    r"|^[:@](?:param|parameter|arg|argument|type)\b.*(?:\n[ ]+.*)*",  # Sphinx's and Epydoc's.
    re.MULTILINE,
)


def _text(function: Any) -> str:
    text = inspect.cleandoc(function.__doc__ or "")
    # Below a title on the very first line, the list has lost its indent.
    return text.replace("\n", "\n    ") if re.match(rf"{_TITLE}:\n\S", text) else text


def describe(function: Any) -> str:
    return re.sub(r"\n{3,}", "\n\n", _LISTS.sub("", _text(function))).strip()


def parameters(function: Any) -> dict[str, str | None]:
    lists = "\n".join(found[0] for found in _LISTS.finditer(_text(function)))
    return {p.arg_name: p.description for p in docstring_parser.parse(f"Summary.\n\n{lists}").params}
