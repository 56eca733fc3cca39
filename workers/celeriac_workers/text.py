"""Making any string fit to store and to send."""

import re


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
