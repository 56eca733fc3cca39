"""What the Messages API refuses. Taken from its docs, its SDK and recorded traffic."""

import base64
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from celeriac.testing.history import History, attachments, sign
from celeriac.testing.models import Model
from celeriac.testing.script import Block, Error, blocks_of

MAX_BODY = 32_000_000
_KEYS = frozenset(
    "model max_tokens messages system tools tool_choice thinking output_config cache_control container "
    "metadata stop_sequences stream service_tier speed inference_geo diagnostics".split()
)
_BETA_KEYS = {
    "context_management": ("compact-2026-01-12", "context-management-"),
    "compaction": ("compact-2026-09-04",),
    "mcp_servers": ("mcp-client-",),
    "fallbacks": ("server-side-fallback-",),
    "billing_policy": ("user-profiles-",),
    "server_timeout_minutes": ("resumption-",),
}
_SAMPLING = ("temperature", "top_p", "top_k")
_SAMPLING_ENDS = "2026-10-21"
_TOOL_KEYS = frozenset(
    "type name description input_schema strict input_examples defer_loading allowed_callers "
    "eager_input_streaming cache_control".split()
)
_BLOCK_KEYS = {
    "text": {"text", "citations"},
    "image": {"source"},
    "document": {"source", "title", "context", "citations"},
    "search_result": {"source", "title", "content", "citations"},
    "container_upload": {"file_id"},
    "tool_reference": {"tool_name"},
    "tool_result": {"tool_use_id", "content", "is_error"},
}


class Refused(Exception):
    def __init__(self, message: str, status: int = 400, kind: str = "invalid_request_error") -> None:
        self.error = Error(status, kind, message)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise Refused(message)


def check_headers(headers: Mapping[str, str], size: int, most: int = MAX_BODY) -> None:
    if not (headers.get("authorization", "").removeprefix("Bearer").strip() or headers.get("x-api-key")):
        raise Refused("Authentication is required.", 401, "authentication_error")
    if size > most:
        raise Refused("Request exceeds the maximum size.", 413, "request_too_large")
    _require("anthropic-version" in headers, "anthropic-version: header is required")


def check_shape(body: dict[str, Any], betas: list[str], version: str) -> Model:
    def has_beta(*families: str) -> bool:
        return any(beta.startswith(families) for beta in betas)

    for key in ("model", "max_tokens", "messages"):
        _require(key in body, f"{key}: Field required")
    for key, value in body.items():
        allowed = (
            key in _KEYS
            or has_beta(*_BETA_KEYS.get(key, ()))
            or (key in _SAMPLING and version < _SAMPLING_ENDS)
        )
        _require(allowed, f"{key}: Extra inputs are not permitted")
        _require(value is not None, f"{key}: Input should not be null")
    if not (model := Model.named(body["model"])):
        raise Refused(f"model: {body['model']}", 404, "not_found_error")
    _check_model(body, model)
    _check_roles(body["messages"])
    _check_tools(body)
    if any(tool.get("type", "").startswith("advisor") for tool in body.get("tools", ())):
        _require(
            has_beta("advisor-tool-"), "tools: Input tag 'advisor' does not match any of the expected tags"
        )
    if output := body.get("output_config", {}).get("format"):
        _check_closed(output["schema"])
    for edit in body.get("context_management", {}).get("edits", ()):
        compacts = edit["type"].startswith("compact")
        _require(
            has_beta("compact-2026-01-12" if compacts else "context-management-"),
            f"edits: unknown {edit['type']}",
        )
        unsupported = f"'{model.name}' does not support the '{edit['type']}' context management strategy"
        _require(model.is_recent or not compacts, unsupported)
        _require(
            not compacts or edit.get("trigger", {}).get("value", 50_000) >= 50_000,
            "trigger: must be at least 50000",
        )
    if "compaction" in body:
        _require(model.is_recent, f"compaction: '{model.name}' does not support compaction")
        clash = output or body.keys() & {"context_management", "stop_sequences"}
        _require(not clash, "cannot be combined with context_management, stop_sequences or a format")
    return model


def _check_model(body: dict[str, Any], model: Model) -> None:
    _require(
        0 <= body["max_tokens"] <= model.max_tokens,
        f"max_tokens: {body['max_tokens']} > {model.max_tokens}, which is the maximum allowed for "
        f"{model.name}",
    )
    if model.always_thinks:
        _require(body.get("tool_choice", {}).get("type") not in ("any", "tool"), "tool_choice: not supported")
        _require(body.get("thinking", {}).get("type") in (None, "adaptive"), "thinking.type: not supported")
    effort = body.get("output_config", {}).get("effort")
    _require(effort != "xhigh" or model.version > (4, 6), "This model does not support effort level 'xhigh'.")


def _check_roles(messages: list[dict[str, Any]]) -> None:
    _require(0 < len(messages) <= 100_000, "messages: at least one message is required")
    for message in messages:
        _require(message.keys() == {"role", "content"}, "messages: Extra inputs are not permitted")
        _require(message["role"] in ("user", "assistant", "system"), "messages: unexpected role")
        _require(message["content"], "messages must have non-empty content")
    for pair in itertools.pairwise([None, *(message["role"] for message in messages)]):
        _require(
            pair not in ((None, "system"), ("system", "user")), "messages: a system message is misplaced"
        )


def _check_tools(body: dict[str, Any]) -> None:
    tools = body.get("tools", ())
    names, kinds = (
        [tool["name"] for tool in tools if "name" in tool],
        [tool.get("type", "") for tool in tools],
    )
    callers = [caller for tool in tools for caller in tool.get("allowed_callers", ())]
    runs_code = any(kind.startswith("code_execution") for kind in (*kinds, *callers))
    _require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    _require(sum(bool(tool.get("strict")) for tool in tools) <= 20, "tools: too many strict tools")
    _require(not tools or not all(tool.get("defer_loading") for tool in tools), "tools: all are deferred")
    for tool in tools:
        _require(
            not (tool.get("defer_loading") and "cache_control" in tool),
            "tools: a deferred tool cannot be cached",
        )
        if tool.get("type", "custom") != "custom":
            _require(
                not tool.keys() & {"input_schema", "description"}, "tools: Extra inputs are not permitted"
            )
            continue
        _require(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), "tools: String should match pattern")
        _require(tool.keys() <= _TOOL_KEYS, "tools: Extra inputs are not permitted")
        schema = tool["input_schema"]
        plain = schema.get("type") == "object" and not schema.keys() & {"oneOf", "allOf", "anyOf"}
        _require(plain, "tools: input_schema must be a plain object")
        for name in schema.get("properties", ()):
            _require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), "tools: Property keys should match pattern")
        if tool.get("strict"):
            _check_closed(schema)
    _require(runs_code or "container" not in body, "container: needs a code execution tool")


def _check_closed(node: Any) -> None:
    if isinstance(node, dict) and node.get("type") == "object":
        _require(
            node.get("additionalProperties") is False,
            "'additionalProperties' must be explicitly set to false",
        )
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _check_closed(child)


def check_history(
    body: dict[str, Any], history: History, paused: set[bytes], model: Model, window: int
) -> None:
    """`paused` holds the digests of the conversations whose reply ended in a pause."""
    _require(
        history.tokens[-1] <= window, f"prompt is too long: {history.tokens[-1]} tokens > {window} maximum"
    )
    role, blocks = history.live[-1]
    continues = history.digests[-2] in paused or blocks[-1]["type"] == "compaction" or "compaction" in body
    _require(
        role != "assistant" or continues or not model.is_recent,
        "This model does not support assistant message prefill",
    )
    ttls = [ttl for _, ttl in history.markers(body.get("cache_control"))]
    _require(len(ttls) <= 4, "A maximum of 4 blocks with cache_control may be provided")
    _require(ttls == sorted(ttls), "a 1h cache_control block must not come after a 5m one")
    _check_pairs(history)
    _check_open_calls(body, history)
    for prefix, (role, blocks) in zip(history.digests, history.live, strict=False):
        for block in blocks:
            if role == "user":
                _check_user_block(block)
            elif role == "assistant":
                _check_assistant_block(block, prefix if model.always_thinks else None, body)
        _require("thinking" not in blocks[-1]["type"], "The final block of a message cannot be `thinking`")
    sources = [(b["type"], b["source"]) for _, blocks in history.live for b in attachments(blocks)]
    images, most = [source for kind, source in sources if kind == "image"], 600 if model.is_recent else 100
    _require(len(images) <= most, "too many images")
    for image in images:
        _check_image(image, 2000 if len(images) > 20 else 8000)
    pages = sum(
        _pages(source["data"]) for _, source in sources if source.get("media_type") == "application/pdf"
    )
    _require(pages <= most, f"A maximum of {most} PDF pages may be provided.")


def _pages(data: str) -> int:
    from pypdf import PdfReader
    from pypdf.errors import PyPdfError

    try:
        return len(PdfReader(io.BytesIO(base64.b64decode(data))).pages)
    except (PyPdfError, ValueError):
        raise Refused("The PDF specified was not valid.") from None


def _check_open_calls(body: dict[str, Any], history: History) -> None:
    """While the server's own turn is open, only results may come in."""
    for (role, said), (_, answer) in itertools.pairwise(history.live):
        uses = [block for block in said if block["type"] == "tool_use"] if role == "assistant" else []
        done = {block.get("tool_use_id") for block in said}
        from_code = [use for use in uses if use.get("caller", {}).get("type", "direct") != "direct"]
        if from_code or (uses and any(b["type"].endswith("_tool_use") and b["id"] not in done for b in said)):
            _require(
                all(block["type"] == "tool_result" for block in answer),
                "only tool results may follow an open call",
            )
        if from_code and answer is history.live[-1][1]:
            _require("container" in body, "container_id is required when there are pending tool uses")
        ids = {use["id"] for use in from_code}
        _require(
            not attachments([b for b in answer if b.get("tool_use_id") in ids]), "a program takes only text"
        )


def _merged(history: History) -> Iterator[list[Block]]:
    merged: list[Block] = []
    for at, (role, blocks) in enumerate(history.live):
        merged += blocks
        if at + 1 == len(history.live) or history.live[at + 1][0] != role:
            yield merged
            merged = []


def _check_pairs(history: History) -> None:
    waiting: list[str] = []
    seen: set[str] = set()
    for blocks in _merged(history):
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        _require(set(answered) <= set(waiting), "unexpected `tool_use_id` found in `tool_result` blocks")
        _require(len(set(answered)) == len(answered), "each tool_use must have a single result")
        first = all(block["type"] == "tool_result" for block in blocks[: len(waiting)])
        _require(
            first and len(answered) == len(waiting),
            "`tool_use` ids were found without `tool_result` blocks immediately after",
        )
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        _require(
            seen.isdisjoint(waiting) and len(set(waiting)) == len(waiting), "`tool_use` ids must be unique"
        )
        seen.update(waiting)
    _require(not waiting, "`tool_use` ids were found without `tool_result` blocks immediately after")


def _check_user_block(block: Block) -> None:
    kind = block["type"]
    _require(kind in _BLOCK_KEYS, f"unknown block type {kind!r}")
    _require(
        block.keys() - {"type", "cache_control"} <= _BLOCK_KEYS[kind],
        f"{kind}: Extra inputs are not permitted",
    )
    if kind == "text":
        _require(block["text"].strip(), "text content blocks must contain non-whitespace text")
    if kind == "tool_result":
        content = blocks_of(block.get("content") or [])
        if block.get("is_error"):
            _require(content, "content cannot be empty if `is_error` is true")
            _require(
                all(b["type"] == "text" for b in content),
                "all content must be type `text` if `is_error` is true",
            )
        kinds = {inner["type"] for inner in content}
        _require(
            len(kinds) < 2 or not kinds & {"search_result", "tool_reference"},
            "cannot be mixed with other content",
        )
        for inner in content:
            _require("cache_control" not in inner, "cache_control cannot be set inside a tool_result")
            _check_user_block(inner)


def _check_assistant_block(block: Block, prefix: bytes | None, body: dict[str, Any]) -> None:
    match block["type"]:
        case "text":
            _require(block["text"].strip(), "text content blocks must contain non-whitespace text")
        case "thinking":
            _require(
                block.get("signature")
                and (not prefix or block["signature"] == sign(prefix, block["thinking"])),
                "Invalid `signature` in `thinking` block",
            )
            _require("cache_control" not in block, "cache_control cannot be set on thinking")
        case "compaction" if "signature" in block:
            _require(block["signature"].endswith(sign(b"", block["content"])), "compaction_signature_invalid")
            _require(blocks_of(body["messages"][0]["content"])[0] == block, "compaction_block_misplaced")
        case "document" | "image" | "tool_result":
            raise Refused(f"an assistant message cannot hold a {block['type']} block")


def _check_image(source: dict[str, Any], widest: int) -> None:
    from PIL import Image

    if source["type"] == "base64":
        _require(len(source["data"]) <= 10 * 2**20, "image exceeds 10 MB maximum")
        try:
            image = Image.open(io.BytesIO(base64.b64decode(source["data"])))
        except (OSError, ValueError):
            raise Refused("Could not process image") from None
        _require(image.get_format_mimetype() == source["media_type"], "image does not match its media_type")
        _require(max(image.size) <= widest, "image_dimensions_too_large")
