"""`batch_tool` as Claude sees it. It has no code of its own: `turn/plan.py` unfolds it into a round."""

from typing import Any

from celeriac.turn.plan import BATCH_TOOL, MAX_CALLS

_DESCRIPTION = f"""\
Run several tool calls at the same time. Whenever you need two or more calls that do not depend on \
each other's results, put them all in one {BATCH_TOOL} call: they run in parallel on many machines, \
so the batch takes only as long as its slowest call. A call that needs another's result belongs in \
a later turn.

The result is a JSON list in the order of the invocations. Each item has "output", or "error" if \
that call failed; the other calls are not affected.

To call one tool for many values, write one invocation with "each" instead of repeating it. To go \
over a list that a tool returned earlier, name that tool in "from" instead of copying the list. \
One turn takes up to {MAX_CALLS:,} calls."""

_EACH = {
    "type": "object",
    "description": "Make one call per value, each with the shared `arguments`. Give `values` or `from`.",
    "properties": {
        "argument": {"type": "string", "description": "The argument that takes each value."},
        "values": {"type": "array"},
        "from": {
            "type": "string",
            "description": "A tool's name, for its latest result, or a ref such as r2-0.",
        },
        "pointer": {
            "type": "string",
            "description": "A JSON pointer to the list in that result, such as /files.",
        },
    },
    "required": ["argument"],
}

DEFINITION: dict[str, Any] = {
    "name": BATCH_TOOL,
    "description": _DESCRIPTION,
    # Without this the API holds the input back until it is whole, and no call could start early.
    "eager_input_streaming": True,
    "input_schema": {
        "type": "object",
        "properties": {
            "invocations": {
                "type": "array",
                "items": {
                    "type": "object",
                    "properties": {
                        "name": {"type": "string", "description": "The tool to call."},
                        "arguments": {
                            "type": "object",
                            "description": "Its arguments, as for a direct call.",
                        },
                        "each": _EACH,
                    },
                    "required": ["name"],
                },
            }
        },
        "required": ["invocations"],
    },
}
