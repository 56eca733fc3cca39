"""The tools of one job: refund every late order of 1,000 customers, whose orders come to 690 kB."""

from typing_extensions import TypedDict

LATE = 100
CODE = """\
import asyncio
found = await asyncio.gather(*[orders(customer=c) for c in await customers()])
len(await asyncio.gather(*[refund(order=o["id"]) for some in found for o in some if o["late"]]))"""


class Order(TypedDict):
    id: int
    late: bool
    item: str
    placed: str
    address: str


def customers() -> list[int]:
    """Every customer's id."""
    return list(range(10 * LATE))


def orders(customer: int) -> list[Order]:
    """A customer's orders."""
    rest = {
        "item": "Reading lamp, brass, large",
        "placed": "2026-12-01",
        "address": "12 Long Lane, Upper Example, EX1 2MP",
    }
    return [
        {"id": 10_000 + customer * 5 + n, "late": customer % 10 == 0 and n == 2, **rest} for n in range(5)
    ]


def refund(order: int) -> str:
    """Refund an order."""
    return "refunded"
