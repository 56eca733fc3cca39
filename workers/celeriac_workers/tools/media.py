"""Images and PDFs, made acceptable to the API before they can enter a history."""

import base64
import io
import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

# Past 20 images in a request the API's limit drops to 2,000 px, even for those already in history.
MAX_SIDE = 2000
MAX_IMAGE_BYTES = 1_500_000
MAX_PIXELS = 40_000_000
MAX_PDF_BYTES = 7_000_000
MAX_PDF_PAGES = 100
_PAGES_PER_IMAGE = 5
_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"%PDF-")


@dataclass(frozen=True)
class File:
    """An image or a PDF for Claude to look at, as bytes or a path. Use it in a result or a prompt."""

    source: bytes | str | PathLike[str]

    def read(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else Path(self.source).read_bytes()


class Attachment(NamedTuple):
    block: dict[str, Any]
    weight: int
    """Its share of what one request may hold, in images."""


def looks_like_media(data: bytes) -> bool:
    return data.startswith(_SIGNATURES) or (data.startswith(b"RIFF") and data[8:12] == b"WEBP")


def embedded_bytes(block: Any) -> bytes | None:
    """The data of an API image or document block that carries it in base64."""
    match block:
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(data)}}:
            return base64.b64decode(data)
    return None


def prepare(data: bytes) -> Attachment | str:
    """A block that the API will take, or the text of a PDF that is too large to be one."""
    try:
        return _prepare_pdf(data) if data.startswith(b"%PDF-") else _prepare_image(data)
    except Exception as error:
        raise ValueError(f"it holds an image or a PDF that cannot be read ({error})") from error


def _block(kind: str, media_type: str, data: bytes) -> dict[str, Any]:
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def _prepare_image(data: bytes) -> Attachment:
    from PIL import Image, ImageOps

    image: Image.Image = Image.open(io.BytesIO(data))
    size = image.size
    image.draft(None, (MAX_SIDE, MAX_SIDE))  # A large JPEG is decoded at a fraction of its size.
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{size[0]} by {size[1]} px is over {MAX_PIXELS // 10**6} million; scale it down")
    image.load()
    kind = image.format or ""
    if kind not in ("PNG", "JPEG", "GIF", "WEBP") or max(size) > MAX_SIDE or len(data) > MAX_IMAGE_BYTES:
        image = image if image.mode in ("RGB", "RGBA", "L") else image.convert("RGBA")
        image.thumbnail((MAX_SIDE, MAX_SIDE))
        image = ImageOps.exif_transpose(image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        kind = "JPEG" if kind == "JPEG" else "PNG"
        while len(data := as_bytes(image, kind)) > MAX_IMAGE_BYTES:
            if kind == "JPEG":
                image.thumbnail((max(image.size) * 3 // 4,) * 2)
            kind = "JPEG"
    return Attachment(_block("image", f"image/{kind.lower()}", data), 1)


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
    return f"[A PDF of {pages} pages that cannot be attached. Its text follows.]\n{text}"
