"""Awkward things for a tool to return or raise."""

import dataclasses
import io
import itertools
import random
from datetime import date
from decimal import Decimal


@dataclasses.dataclass
class Point:
    x: int
    day: date


def numbers():
    import numpy

    return [Decimal("1.10"), numpy.int64(3), float("nan"), 2**80, numpy.array([[1.5]])]


def png(width, height, noisy=False):
    from PIL import Image

    pixels = random.Random(0).randbytes(width * height * 3) if noisy else bytes(width * height * 3)
    Image.frombytes("RGB", (width, height), pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def blank_png(side):
    from PIL import Image

    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pdf(pages):
    from pypdf import PdfWriter

    writer = PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(100, 100)
    writer.write(file := io.BytesIO())
    return file.getvalue()


def raising(error):
    raise error


def circular():
    items = []
    items.append(items)
    return items


ODD = {
    "numbers": numbers,
    "dataclass": lambda: Point(1, date(2028, 2, 29)),
    "bytes": lambda: [b"text", b"\xff\x00"],
    "surrogate": lambda: "a\ud83d",
    "raises_surrogate": lambda: raising(ValueError("a\ud83d")),
    "exits": lambda: raising(SystemExit(3)),
    "blank": lambda: "  ",
    "object": object,
    "circular": circular,
    "endless": lambda: itertools.repeat("x" * 1000),
    "huge": lambda: "x" * (65 << 20),
    "heavy_png": lambda: png(1450, 1450, noisy=True),
    "full_png": lambda: png(700, 700, noisy=True),
    "wide_png": lambda: png(2100, 10),
    "vast_png": lambda: blank_png(13_000),
    "long_number": lambda: -(10**4299),
    "small_png": lambda: png(4, 4),
    "broken_png": lambda: png(50, 50, noisy=True)[:200],
    "pdf": lambda: pdf(2),
    "long_pdf": lambda: pdf(100),
    "files": lambda: {"files": ["a.py", "b.py", "c.py"]},
}
