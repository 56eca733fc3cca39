"""Making any string fit to store and to send."""

import hashlib
import json
import re
from typing import Any, NoReturn

import msgspec


def repair(text: str) -> str:
    """Join split surrogate pairs and replace lone halves, which UTF-8 cannot carry."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


_SECRETS = re.compile(
    r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)"
    r"|(\b(?:bearer|authorization\W{1,5}(?:basic|token)) +)"
    r"(?=[\w.~+/=-]{0,500}[\d_.=+/-]\w|\w{16})[\w.~+/=-]+"
    r"|([?&\s;](?:password|passwd|pwd|secret|client_secret|api_?key|(?:access_)?token|sig(?:nature)?)=)"
    r"[^\s&;'\"]+",
    re.IGNORECASE,
)


def mask(text: str) -> str:
    """Hide passwords in URLs and connection strings, and bearer tokens."""
    return _SECRETS.sub(lambda found: f"{found[found.lastindex or 0]}***", text)


def digest(value: object) -> str:
    """A name for a key or a tenant that is safe in Redis keys and gives nothing away."""
    secret = getattr(value, "get_secret_value", None)
    text = str(secret() if secret else value)
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:32]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def dump(value: Any) -> bytes:
    """JSON that the API will take back, even if a model wrote half a surrogate pair."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return repair(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()
