"""Images, PDFs and other content blocks, made acceptable to the API before they can enter a history."""

import base64
import io
import math
import re
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import core_schema

# Past 20 images in a request the API's limit drops to 2,000 px, even for those already in history.
MAX_SIDE = 2000
MAX_IMAGE_BYTES = 1_500_000
MAX_PIXELS = 40_000_000
MAX_PDF_BYTES = 7_000_000
MAX_PDF_PAGES = 100
_PAGES_PER_IMAGE = 5
_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"%PDF-")
_OTHER_IMAGES = re.compile(rb"RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavif", re.DOTALL)
_PLACEHOLDERS = re.compile(r"(\[\w+: attachment \d+\]\n?)+")
ALONE = ("search_result", "tool_reference")
"""The blocks that cannot share a `tool_result` with others."""


class Unreadable(ValueError):
    pass


class File:
    """An image, a PDF or a text file for Claude to read, as bytes or a path. Use it in a result or a
    prompt."""

    def __init__(self, source: bytes | str | PathLike[str]) -> None:
        self.source, self.name = source, None if isinstance(source, bytes) else Path(source).name

    def __repr__(self) -> str:
        return f"File({self.name or '...'})"

    def read(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        return core_schema.is_instance_schema(cls)


class Attachment(NamedTuple):
    block: dict[str, Any]
    weight: int
    """Its share of what one request may hold, in images."""


def looks_like_media(data: bytes) -> bool:
    return data.startswith(_SIGNATURES) or bool(_OTHER_IMAGES.match(data))


def is_block(value: Any) -> bool:
    """One of the API's content blocks, other than text."""
    match value:
        case {
            "type": "image" | "document",
            "source": {"type": "base64" | "text" | "content" | "url" | "file"},
        }:
            return set(value) <= {"type", "source", "title", "context", "citations", "cache_control"}
        case {"type": "search_result", "source": str(), "title": str(), "content": [{"type": "text"}, *_]}:
            return set(value) <= {"type", "source", "title", "content", "citations", "cache_control"}
        case {"type": "tool_reference", "tool_name": str()}:
            return set(value) <= {"type", "tool_name", "cache_control"}
    return False


def placeholder(block: dict[str, Any], number: int) -> str:
    return f"[{block['type']}: attachment {number}]"


def is_only_placeholders(text: str) -> bool:
    return bool(_PLACEHOLDERS.fullmatch(text))


def embedded_bytes(block: Any) -> bytes | None:
    """The data of an API image or document block that carries it in base64."""
    match block:
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(data)}}:
            return base64.b64decode(data)
    return None


def text_document(data: bytes, name: str | None) -> Attachment:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"Claude cannot read {name or 'that file'}. A File is a PDF, an image (PNG, JPEG, GIF, "
            "WebP, BMP, TIFF) "
            "or text in UTF-8, so save it as one of those"
        )
    source = {"type": "text", "media_type": "text/plain", "data": text if text.strip() else "(empty)"}
    return Attachment({"type": "document", "source": source} | ({"title": name} if name else {}), 0)


def prepare(data: bytes, given: dict[str, Any] | None = None) -> Attachment | str:
    """A block that the API will take, or the text of a PDF that is too large to be one. `given` is the
    block that the data came in."""
    try:
        prepared = _prepare_pdf(data) if data.startswith(b"%PDF-") else _prepare_image(data)
    except (_TooLarge, Unreadable):
        raise
    except Exception as error:
        raise Unreadable(f"an image or a PDF that cannot be read ({type(error).__name__})") from error
    if isinstance(prepared, Attachment) and given and given["type"] == prepared.block["type"]:
        return Attachment(given | prepared.block, prepared.weight)
    return prepared


class _TooLarge(ValueError):
    pass


def _block(kind: str, media_type: str, data: bytes) -> dict[str, Any]:
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def _prepare_image(data: bytes) -> Attachment:
    from PIL import Image, ImageOps

    try:
        image: Image.Image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        raise _TooLarge(f"an image is over {MAX_PIXELS // 10**6} million px; scale it down") from None
    size = image.size
    image.draft(None, (MAX_SIDE, MAX_SIDE))  # A large JPEG is decoded at a fraction of its size.
    if image.width * image.height > MAX_PIXELS:
        raise _TooLarge(
            f"an image of {size[0]} by {size[1]} px is over {MAX_PIXELS // 10**6} million; scale it down"
        )
    image.load()
    kind = image.format or ""
    if kind == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
        raise Unreadable(f"a TIFF of {pages} pages, which Claude can take only one by one or as a PDF")
    if kind not in ("PNG", "JPEG", "GIF", "WEBP") or max(size) > MAX_SIDE or len(data) > MAX_IMAGE_BYTES:
        image = image if image.mode in ("RGB", "RGBA", "L") else in_colour(image)
        image.thumbnail((MAX_SIDE, MAX_SIDE))
        image = ImageOps.exif_transpose(image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        kind = "JPEG" if kind == "JPEG" else "PNG"
        while len(data := as_bytes(image, kind)) > MAX_IMAGE_BYTES:
            if kind == "JPEG":
                image.thumbnail((max(image.size) * 3 // 4,) * 2)
            kind = "JPEG"
    return Attachment(_block("image", f"image/{kind.lower()}", data), 1)


def in_colour(image: Any) -> Any:
    """As RGBA. Pillow would turn all above 255 white, so deeper greys are first scaled to fit."""
    if image.mode.startswith(("I", "F")):
        low, high = (image := image.convert("F")).getextrema()
        scale = 255 / ((high - low) or 1)
        image = image.point(lambda level: (level - low) * scale).convert("L")
    return image.convert("RGBA")


def as_bytes(image: Any, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def _prepare_pdf(data: bytes) -> Attachment | str:
    from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(data))
    pages = len(reader.pages)
    if 0 < pages <= MAX_PDF_PAGES and len(data) <= MAX_PDF_BYTES and not reader.is_encrypted:
        return Attachment(_block("document", "application/pdf", data), math.ceil(pages / _PAGES_PER_IMAGE))
    text = "\n\n".join(page.extract_text() for page in reader.pages)
    if not text.strip():
        raise Unreadable(f"a PDF of {pages} pages that cannot be attached, and has no text; split it")
    return f"[A PDF of {pages} pages that cannot be attached. Its text follows.]\n{text}"


def count_pages(pdf: bytes) -> int:
    from pypdf import PdfReader

    return len(PdfReader(io.BytesIO(pdf)).pages)
