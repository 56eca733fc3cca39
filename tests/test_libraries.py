"""What tools really return and really look like. A result is right, or its error says what to do."""

import base64
import io
import ipaddress
import json
import logging
import sqlite3
import sys
import types
from datetime import date
from decimal import Decimal
from typing import Annotated
from xml.etree import ElementTree

import attrs
import msgspec
import numpy
import pandas
import polars
import pydantic
import pytest
import sqlalchemy
from PIL import Image
from sqlalchemy import orm

from celeriac import Celeriac, Context, DefinitionError, File, InvalidInput
from celeriac.testing import batch, call
from support import values
from support.fleet import PATIENCE

ORDERS = pandas.DataFrame({"town": ["Leeds", "York", "Leeds"], "lamps": [1, 2, 3]})


class Card(pydantic.BaseModel):
    number: Annotated[str, pydantic.PlainSerializer(lambda text: f"*{text[-1]}", when_used="json")]
    picture: bytes = b""
    extra: object = None


@pydantic.dataclasses.dataclass
class Login:
    user: str
    password: str = pydantic.Field(exclude=True)


@attrs.define
class Shelf:
    holds: object


class Tagged(msgspec.Struct, rename="camel", tag=True):
    held_item: object
    unset: object = msgspec.UNSET


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


def sql(text):
    return sqlalchemy.create_engine("sqlite://").connect().execute(sqlalchemy.text(text))


RIGHT = {
    "groupby": (
        lambda: ORDERS.groupby("town").sum(),
        [{"town": "Leeds", "lamps": 4}, {"town": "York", "lamps": 2}],
    ),
    "counts": (lambda: ORDERS["town"].value_counts(), {"Leeds": 2, "York": 1}),
    "describe": (lambda: ORDERS.describe()[1:2], [{"index": "mean", "lamps": 2.0}]),
    "row": (lambda: ORDERS.iloc[0], {"town": "Leeds", "lamps": 1}),
    "column": (lambda: {"deep": [ORDERS["lamps"]]}, {"deep": [[1, 2, 3]]}),
    "levels": (
        lambda: ORDERS.groupby(["town", "lamps"]).size()[:1],
        [{"town": "Leeds", "lamps": 1, "value": 1}],
    ),
    "headings": (lambda: ORDERS.groupby("town").agg(["max"])[:1], [{"town": "Leeds", "lamps.max": 3}]),
    "repeats": (
        lambda: ORDERS.set_index("town")["lamps"][::2],
        [{"town": "Leeds", "lamps": n} for n in (1, 3)],
    ),
    "missing": (
        lambda: pandas.DataFrame(
            {
                "f": [1.5, None],
                "i": pandas.array([2**60, None]),
                "t": pandas.to_datetime(["2027-01-02", None]),
            }
        ),
        [{"f": 1.5, "i": 2**60, "t": "2027-01-02T00:00:00"}, {"f": None, "i": None, "t": None}],
    ),
    "scalars": (lambda: [pandas.NA, pandas.NaT, pandas.Period("2027-01")], [None, None, "2027-01"]),
    "polars": (
        lambda: polars.DataFrame({"d": [date(2027, 1, 2), None], "s": [{"p": Decimal("1.10")}, None]}),
        [{"d": "2027-01-02", "s": {"p": "1.10"}}, {"d": None, "s": None}],
    ),
    "nanoseconds": (
        lambda: polars.Series([1]).cast(polars.Datetime("ns")),
        ["1970-01-01T00:00:00.000000001"],
    ),
    "records": (lambda: numpy.array([(1, "a")], dtype=[("n", int), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    "masked": (lambda: numpy.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "times": (
        lambda: [numpy.array(["2027-01", "NaT"], "M8[M]"), numpy.datetime64("2027")],
        [["2027-01", None], "2027"],
    ),
    "sqlalchemy": (
        lambda: [sql("select 1 a, null b"), sql("select 2 a").one()],
        [[{"a": 1, "b": None}], {"a": 2}],
    ),
    "cursor": (lambda: sqlite3.connect(":memory:").execute("select 1 a"), [{"a": 1}]),
    "masking": (
        lambda: Shelf(Tagged([Card(number="1234", extra=ORDERS.iloc[0]), Login("ada", "secret")])),
        {
            "holds": {
                "type": "Tagged",
                "heldItem": [
                    {"number": "*4", "picture": "", "extra": {"town": "Leeds", "lamps": 1}},
                    {"user": "ada"},
                ],
            }
        },
    ),
    "masking beside a picture": (
        lambda: Card(number="12", picture=values.png(4, 4)),
        {"number": "*2", "picture": "[image: attachment 1]", "extra": None},
    ),
    "network": (lambda: ipaddress.ip_network("10.0.0.0/8"), "10.0.0.0/8"),
    "buffer": (lambda: io.StringIO("a\nb"), "a\nb"),
}
REFUSED = {
    "grouped": (lambda: ORDERS.groupby("town"), ".sum()"),
    "twins": (lambda: ORDERS[["town", "town"]], "rename one"),
    "joined": (lambda: sql("select 1 id, 2 id").all(), "rename one"),
    "lazy": (lambda: polars.DataFrame({"a": [1]}).lazy(), ".collect()"),
    "mapped": (lambda: User(id=1), "select the columns"),
    "element": (lambda: ElementTree.fromstring("<a>text</a>"), "return plain data"),
    "sheet": (lambda: File(b"PK\x03\x04\0\0"), "A File is a PDF"),
}


@pytest.fixture
def ask(celeriac_harness):
    """The requests that follow from these replies, with these tools."""

    def ask(tools, *replies):
        app = Celeriac()
        agent = app.agent("a", tools=tools)
        harness = celeriac_harness(app, [*replies, "Done."])
        ask.run = agent.start("Go.")
        ask.run.result(PATIENCE)
        return harness.claude.requests[-1]

    return ask


def test_values_keep_their_labels_text_and_gaps_or_the_error_says_what_to_do(ask):
    def give(name: str):
        return (RIGHT | REFUSED)[name][0]()

    outputs = ask([give], batch(*(call("give", name=name) for name in RIGHT | REFUSED))).outputs
    assert dict(zip(RIGHT, outputs, strict=False)) == {name: right for name, (_, right) in RIGHT.items()}
    for (_, remedy), error in zip(REFUSED.values(), outputs[len(RIGHT) :], strict=True):
        assert "did run" in error and remedy in error


DJANGO = """
import django
from asgiref.sync import sync_to_async
django.setup()
from django import forms
from django.contrib.auth.models import Group
from django.db import connection
from django.http import QueryDict
from django.utils.translation import gettext_lazy
from celeriac import Celeriac

class Form(forms.Form):
    age = forms.IntegerField()

def plain():
    with connection.schema_editor() as editor:
        editor.create_model(Group)
    Group.objects.create(name="staff")
    return [Group.objects.values("name"), gettext_lazy("Hello"), QueryDict("a=1&a=2&b=3"), Form({}).errors]

def whole():
    return Group.objects.all()

async def awaited():
    count = await Group.objects.acount()
    await sync_to_async(lambda: connection.connection.close())()  # As a restart of the database would.
    return count

app = Celeriac("shop")
app.agent("clerk", tools=[plain, whole, awaited])
"""


def test_djangos_values_and_an_async_tool_whose_connection_was_dropped(own):
    (own.folder / "site_app.py").write_text(DJANGO)
    (own.folder / "site_settings.py").write_text(
        'DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}\n'
        'INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]'
    )
    own.spec, own.env["DJANGO_SETTINGS_MODULE"] = "site_app:app", "site_settings"
    own.worker()
    own.cli("run", "clerk", own.script(call("plain"), call("whole"), *[call("awaited")] * 3, "Done."))
    plain, whole, *counts = own.app.runs()[0].calls()
    assert plain.output == [
        [{"name": "staff"}],
        "Hello",
        {"a": ["1", "2"], "b": "3"},
        {"age": ["This field is required."]},
    ]
    assert ".values(" in whole.error and [made.output for made in counts] == [1, 1, 1]


def test_files_of_each_kind(ask, tmp_path):
    (tmp_path / "orders.csv").write_bytes("\ufefftown\r\nKöln\r\n".encode())
    (tmp_path / "long.txt").write_text("line\n" * 50_000)
    Image.new("RGB", (4, 4)).save(tmp_path / "old.bmp")

    def files():
        damaged = values.png(50, 50, noisy=True)[:200]
        return {
            "total": 1,
            "damaged": damaged,
            "csv": File(tmp_path / "orders.csv"),
            "bmp": File(tmp_path / "old.bmp"),
        }

    def long():
        return File(tmp_path / "long.txt")

    request = ask([files, long], [call("files"), call("long")])
    _, text, picture = request.tool_results[0]["content"]
    assert request.results[0]["total"] == 1 and "cannot be read" in request.results[0]["damaged"]
    assert (text["title"], text["source"]["data"]) == ("orders.csv", "town\r\nKöln\r\n")
    assert picture["source"]["media_type"] == "image/png" and "read_result" in request.results[1]
    ask.run.cancel()
    with pytest.raises(InvalidInput, match="text in UTF-8"):
        ask.run.send(File("Köln".encode("utf-16")))


@pytest.mark.parametrize("size", [700, 5000])
def test_of_many_results_some_are_whole_the_rest_are_counted_and_there_is_one_note(fleet, size):
    each = {"name": "big", "arguments": {"size": size}, "each": {"argument": "fill", "values": ["x"] * 1000}}
    [[*shown, rest]] = fleet.answer(batch(each)).outputs
    assert {item["output"] for item in shown} == {"x" * size + "NEEDLE"} and len(shown) * size > 80_000
    assert rest["not_shown"] == 1000 - len(shown) and json.dumps([shown, rest]).count("read_result") == 1


def test_an_error_is_logged_without_its_message_and_reaches_claude_without_passwords(ask, caplog):
    def connect():
        raise OSError(
            "no postgresql://app:s3cret@db/x, Authorization: Bearer abc.DEF1 or host=db password=s3cret"
        )

    said = ask([connect], call("connect")).results[0]
    assert said == "OSError: no postgresql://app:***@db/x, Authorization: Bearer *** or host=db password=***"
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert (record.exc_info[0].__name__, record.run_id) == ("OSError", ask.run.id)
    assert "in connect" in caplog.text and "postgresql" not in caplog.text + str(record.exc_info[1])


def google(order: int):
    """Refund an order.

    Args:
        order: Its number,
            from the receipt.

    Never a gift card.

    Example:
        refund(7)
    """


def numpy_style(order: int):
    """Refund an order.

    Parameters
    ----------
    order : int
        Its number,
        from the receipt.

    Never a gift card.

    Examples
    --------
    refund(7)
    """


def sphinx(order: int):
    """Refund an order.

    :param order: Its number,
        from the receipt.
    :type order: int

    Never a gift card. As in refund(7)
    """


def test_all_of_a_docstring_reaches_claude_once(ask):
    for offered in ask([google, numpy_style, sphinx]).body["tools"][:3]:
        assert (
            offered["input_schema"]["properties"]["order"]["description"] == "Its number,\nfrom the receipt."
        )
        assert "Never a gift card." in offered["description"] and "refund(7)" in offered["description"]
        assert "receipt" not in offered["description"]


def test_what_annotations_say_is_kept_and_null_means_the_default(ask):
    def pay(
        context: Context,
        amount: Annotated[int, "In pence"],
        sender: Annotated[str, pydantic.Field(alias="from")],
        limit: Annotated[int, pydantic.Field(default=20, ge=1)],
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        unit: str = "GBP",
    ):
        context.progress({"pct": 50})
        return [amount, sender, limit, tags, unit]

    request = ask([pay], call("pay", amount=1, unit=None, limit=None, **{"from": "ada"}))
    schema = request.body["tools"][0]["input_schema"]
    assert request.results == [[1, "ada", 20, [], "GBP"]] and schema["required"] == ["amount", "from"]
    assert schema["properties"]["amount"]["description"] == "In pence"
    assert [event.message for event in ask.run.events() if event.type == "call_progress"] == ['{"pct":50}']
    with pytest.raises(DefinitionError, match="context: Context"):
        Celeriac().tool(lambda context: None, name="t")


def test_a_notebook_cell_that_is_run_again_replaces_its_tool_and_its_agent(celeriac_harness, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    notebook.app, cell = Celeriac(), "@app.tool\ndef price({}): return {}\n"
    exec(cell.format("", 1) + "desk = app.agent('desk', tools=[price])", vars(notebook))
    harness = celeriac_harness(notebook.app, [call("price"), lambda t: str(t.results)])
    assert notebook.desk.start("Go.").result(PATIENCE) == "[1]"
    exec(cell.format("vat: int = 2", "vat"), vars(notebook))
    assert notebook.desk.start("Go.").result(PATIENCE) == "[2]" and "vat" in str(
        harness.claude.requests[-1].body
    )
    exec("desk = app.agent('desk', tools=[price], system='New.')", vars(notebook))
    with pytest.raises(DefinitionError, match="taken"):
        exec(cell.format("", 1) * 2, vars(notebook))


def test_a_mapped_dataclass_is_refused_as_any_mapped_instance(ask):
    class Base(orm.MappedAsDataclass, orm.DeclarativeBase): ...

    class Member(Base):
        __tablename__ = "members"
        password_hash: orm.Mapped[str] = orm.mapped_column(primary_key=True)

    def member():
        return Member("HASH")

    assert "select the columns" in ask([member], call("member")).results[0]


def test_pictures_and_pdfs_lose_nothing_without_a_word(ask):
    deep, pages, scanned = Image.new("I;16", (2, 1), 1000), io.BytesIO(), io.BytesIO()
    deep.putpixel((1, 0), 60_000)
    page = Image.new("L", (4, 4))
    page.save(pages, "TIFF", save_all=True, append_images=[page] * 2)
    page.save(scanned, "PDF", save_all=True, append_images=[page] * 100)

    def scans():
        return [deep, pages.getvalue(), scanned.getvalue()]

    text, picture = ask([scans], call("scans")).tool_results[0]["content"]
    assert "a TIFF of 3 pages" in text["text"] and "has no text" in text["text"]
    shown = Image.open(io.BytesIO(base64.b64decode(picture["source"]["data"])))
    assert shown.convert("L").getextrema() == (0, 255)
