"""Nothing that a tool returns or raises, and nothing in a prompt, can spoil a later request."""

import base64
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from celeriac import File, InvalidInput
from celeriac.testing import batch, call
from celeriac.turn.early import BatchScanner
from celeriac_workers.tools import results
from support import values
from support.fleet import PATIENCE, outputs

TEXT = st.text(st.characters(codec=None), max_size=20)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
KEYS = st.sampled_from(
    ["name", "arguments", "invocations", "each", "argument", "values", "from", "pointer", "value"]
)
JSON = st.recursive(
    SCALARS | st.sampled_from(["echo", "batch_tool", "value", "/0"]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(KEYS | TEXT, inner, max_size=4) | inner.map(json.dumps)
    ),
)
INVOCATIONS = JSON | st.fixed_dictionaries(
    {"name": st.sampled_from(["echo", "batch_tool", "typed"])},
    optional={
        "arguments": JSON,
        "each": st.fixed_dictionaries({"argument": KEYS}, optional={"values": JSON, "from": JSON}),
    },
)
LEAVES = (
    SCALARS
    | st.floats()
    | st.binary()
    | st.decimals(allow_nan=False)
    | st.dates()
    | st.datetimes()
    | st.timedeltas()
)
LEAVES |= st.uuids() | st.fractions() | st.complex_numbers() | st.builds(object)
PYTHON = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(LEAVES, inner) | st.frozensets(LEAVES),
)


def odd(*names):
    return batch(*(call("odd", name=name) for name in names))


@given(PYTHON)
@settings(max_examples=300)
def test_any_python_value_becomes_strict_json_or_a_clear_refusal(value):
    try:
        output, _ = results.encode(value)
    except ValueError as error:
        assert re.search("no JSON form|two keys", str(error))
    else:
        json.dumps(json.loads(output.decode()), allow_nan=False, ensure_ascii=False).encode()


@given(JSON.filter(lambda value: "\\ud" not in json.dumps(value)))
def test_plain_data_comes_through_unchanged(value):
    assert json.loads(results.encode(value)[0]) == value


@given(invocations=st.lists(INVOCATIONS, min_size=1, max_size=6) | JSON)
@settings(max_examples=150)
def test_any_json_through_batch_tool_gets_one_valid_result(_shared, invocations):
    request = _shared.answer(call("batch_tool", invocations=invocations))
    assert len(request.tool_results) == 1
    if isinstance(invocations, list) and invocations:
        assert len(request.results[0]) == len(invocations)
        assert all(("output" in item) != ("error" in item) for item in request.results[0])


@given(st.lists(st.fixed_dictionaries({"name": st.just("echo"), "arguments": JSON})), st.integers(1, 30))
def test_the_scanner_finds_each_invocation_however_the_stream_is_cut(invocations, size):
    text, scanner = json.dumps({"invocations": invocations}), BatchScanner()
    found = [item for at in range(0, len(text), size) for item, _ in scanner.feed(text[at : at + size])]
    assert found == json.loads(text)["invocations"]


def test_odd_values_become_strict_json_with_no_digits_lost(fleet):
    assert fleet.answer(
        odd("numbers", "dataclass", "bytes", "surrogate", "raises_surrogate", "exits")
    ).outputs == [
        ["1.10", 3, "NaN", 2**80, [[1.5]]],
        {"x": 1, "day": "2028-02-29"},
        ["text", {"base64": "/wA="}],
        "a\ufffd",
        "ValueError: a\ufffd",
        "SystemExit: 3",
    ]
    assert fleet.answer(call("odd", name="blank")).results == ["(no output)"]


def test_what_cannot_be_encoded_fails_alone_and_says_that_the_tool_did_run(fleet):
    *failed, fine = fleet.answer(
        odd("object", "circular", "endless", "huge", "vast_png", "long_number", "dataclass")
    ).outputs
    assert all("The tool did run" in text for text in failed) and "64 MB" in failed[3]
    assert "13000 by 13000 px" in failed[4] and "4,000 digits" in failed[5]
    assert fine == {"x": 1, "day": "2028-02-29"}


def test_images_are_shrunk_on_arrival_and_follow_the_text_with_pdfs(fleet):
    [result] = fleet.answer(odd("heavy_png", "wide_png", "pdf")).tool_results
    heavy, wide, pdf = (block for block in result["content"] if block["type"] != "text")
    assert result["content"][0]["type"] == "text" and pdf["source"]["media_type"] == "application/pdf"
    assert len(heavy["source"]["data"]) < 2_100_000
    assert Image.open(io.BytesIO(base64.b64decode(wide["source"]["data"]))).width == 2000


def test_attachments_beyond_a_rounds_share_can_be_fetched(fleet):
    run = fleet.start(odd(*["small_png"] * 25), call("read_result", ref="r1-24", attachment=1), "Done.")
    assert fleet.finish(run).tool_results[0]["content"][1]["type"] == "image"
    assert "attachment=1" in fleet.requests(run)[1].results[0][24]["more"]


def test_a_round_shares_one_budget_and_the_rest_can_be_paged_and_searched(fleet):
    reads = [call("read_result", ref="r1-3", offset=99_998), call("read_result", ref="r1-3", search="needle")]
    run = fleet.start(
        batch(*[call("big", size=100_000, fill="é")] * 10, call("echo", value="small")),
        batch(*reads),
        "Done.",
    )
    page, search = fleet.finish(run).outputs
    shared = fleet.requests(run)[1]
    assert 90_000 < len(shared.tool_results[0]["content"].encode()) <= 100_000
    assert len({len(text) for text in shared.outputs[:10]}) == 1 and shared.outputs[10] == "small"
    assert (page["text"], search["matches"][0]["offset"]) == ("ééNEEDLE", 100_000)
    assert len(run.calls()[0].output) == 100_006


def test_read_result_stays_within_its_run(fleet):
    other = fleet.start(call("echo", value="private"), "Done.")
    fleet.finish(other)
    for text in fleet.answer(
        batch(call("read_result", ref=other.calls()[0].id), call("read_result", ref="r1-0"))
    ).outputs:
        assert "No earlier turn of this run" in text


def test_failures_stay_visible_in_a_batch_of_ten_thousand(fleet):
    calls = [call("fail", message="the one") if n == 9876 else call("echo", value=n) for n in range(10_000)]
    run = fleet.start(batch(*calls), call("read_result", ref="r1", search="r1-9999 "), "Done.")
    assert "output: 9999" in fleet.finish(run).results[0]["matches"][0]["text"]
    request = fleet.requests(run)[1]
    assert {"tool_name": "fail", "index": 9876, "error": "KeyError: 'the one'"} in request.results[0]
    assert len(request.tool_results[0]["content"]) <= 100_000
    assert sum(item.get("not_shown", 1) for item in request.results[0]) == 10_000


def test_limits_on_calls_and_nesting_refuse_with_the_limit(fleet):
    run = fleet.start(batch(*[call("echo")] * 10_001), "Done.")
    assert "10,000 calls" in fleet.finish(run).results[0] and len(run.calls()) == 1
    nested = call("echo", value="bottom")
    for _ in range(8):
        nested = batch(nested)
    assert "bottom" in fleet.start(nested, outputs).result(PATIENCE)
    assert "at most 8 levels" in fleet.start(batch(nested), outputs).result(PATIENCE)


def test_a_prompt_is_repaired_or_refused_before_it_is_stored(fleet):
    prompt = fleet.script("Done.")
    run = fleet.shop.clerk.start([prompt, "  ", File(values.png(2100, 10))])
    assert run.result(PATIENCE) == "Done."
    fleet.scripts[f"{prompt}\ufffd"] = ["Repaired."]
    assert fleet.shop.clerk.start(f"{prompt}\ud83d").result(PATIENCE) == "Repaired."
    for bad in [
        "",
        [],
        7,
        [{"type": "tool_result"}],
        [{"type": "text", "text": "x", "y": 1}],
        File(b"\0junk"),
        File(values.png(50, 50, noisy=True)[:200]),
        "x" * 16_000_000,
    ]:
        with pytest.raises(InvalidInput):
            fleet.shop.clerk.start(bad)


def test_no_exception_in_an_async_tool_stops_its_loop_or_hangs_its_run(own):
    own.worker()
    run = own.start(
        batch(call("escape", how="exit"), call("escape", how="base")), call("nap", seconds=0), "Done."
    )
    assert own.finish(run).results[0] > 0
    assert [made.error for made in run.calls()[:2]] == ["SystemExit: 2", "BaseException: odd"]


def test_unread_messages_share_the_limit_of_a_prompt(own):
    run = own.start("Nobody serves this.")
    run.send("x" * 9_000_000)
    with pytest.raises(InvalidInput, match="yet to read"):
        run.send("x" * 9_000_000)
    run.send("A short one fits.")
