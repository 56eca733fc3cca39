"""The Lua script: its transactions, and its agreement with what Python declares."""

import asyncio
import inspect
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celeriac.store import keys as store_keys
from celeriac.store import ops as store_ops
from celeriac.store.format1 import migration
from celeriac.store.schema import JobDoc, RoundDoc, RunConfig, RunDoc
from celeriac.store.script import SCRIPT
from celeriac_workers.engine import ops as engine_ops
from celeriac_workers.engine.client import OpClient
from celeriac_workers.engine.location import Location
from celeriac_workers.engine.op import op
from celeriac_workers.engine.script import Script
from celeriac_workers.errors import OpFailed
from celeriac_workers.loops import engine_loop
from support.servers import RedisServer

CODE = {name: re.sub(r"--.*|'[^'\n]*'", "", text) for name, text in SCRIPT.files.items()}
OPS = [
    function
    for module in (engine_ops, store_ops, migration)
    for function in vars(module).values()
    if hasattr(function, "lua_name")
]


@pytest.mark.parametrize(
    ("names", "struct"),
    [
        ("job|body|heir|earlier|later", JobDoc),
        ("round|draft", RoundDoc),
        ("run|owner|child|payer|root", RunDoc),
        (r"\w+\.config", RunConfig),
    ],
)
def test_lua_uses_the_declared_fields_and_no_other(names, struct):
    used = {field for code in CODE.values() for field in re.findall(rf"(?<![.\w])(?:{names})\.(\w+)", code)}
    assert used and used <= set(struct.__struct_fields__)


def test_each_name_that_one_file_takes_from_another_is_there():
    for name, code in CODE.items():
        for module in re.findall(r"^local \w+ = require\('(\w+)'\)", SCRIPT.files[name], re.MULTILINE):
            known = (
                SCRIPT.keys
                if module == "keys"
                else re.findall(rf"\b{module}\.(\w+)(?:\(.*\)\n  | =)", CODE.get(module, ""))
            )
            taken = set(re.findall(rf"(?<![.\w]){module}\.(\w+)", code))
            assert module == "key_types" or taken <= {*known, "ping"}, (name, module)


def test_each_op_is_in_lua_and_each_argument_that_lua_reads_is_declared():
    for function in OPS:
        file, name = function.lua_name.split(".")
        assert re.search(rf"^(function )?{file}\.{name}\b", CODE[file], re.MULTILINE), function.lua_name
    declared = {argument for function in OPS for argument in inspect.signature(function).parameters}
    assert {argument for code in CODE.values() for argument in re.findall(r"\bargs\.(\w+)", code)} <= declared


PROBE = """\
local keys = require('keys')
local probe = ...

local function stumble(doc)
  return doc.missing.field
end

function probe.change(args)
  local doc = keys.run(args.id):doc('doc') or keys.run(args.id):put('doc', {inner = {}})
  doc.inner.count = (doc.inner.count or 0) + args.by
  if args.by == 0 then return end
  keys.events(args.id):push('changed')
  keys.ids():add(args.id, doc.inner.count)
  if args.fail then stumble(doc) end
end

function probe.sorted(args)
  local set, seen = keys.ids(), {}
  for _, step in ipairs(args.steps) do
    if step[1] == 'add' then set:add(step[2], step[3]) end
    if step[1] == 'remove' then set:remove(step[2]) end
    if step[1] == 'count' then seen[#seen + 1] = set:count() .. '' end
    if step[1] == 'first' then seen[#seen + 1] = table.concat((set:first(3, step[3]))) end
  end
  return table.concat(seen, ' ')
end
"""


@op("probe.change")
def change(*, id: str, by: int, fail: bool = False) -> None: ...


@op("probe.sorted")
def on_sorted(*, steps: list) -> str: ...


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    (folder / "probe.lua").write_text(PROBE)
    server = RedisServer(folder / "redis", "--save", "")
    script = Script([SCRIPT.paths["hooks"].parent, folder], [store_keys])
    client = OpClient(Location(server.url, "probe"), "probe", script, lambda due: None)

    def in_one_batch(*ops):
        async def send():
            return await asyncio.gather(*map(client.call, ops), return_exceptions=True)

        return engine_loop.wait(send())

    yield in_one_batch, server.client
    engine_loop.wait(client.close())
    server.kill()


def stored(redis, name):
    doc = redis.hget(f"celeriac:{{probe}}:run:{name}", "doc")
    return doc and (
        json.loads(doc)["inner"]["count"],
        redis.llen(f"celeriac:{{probe}}:events:{name}"),
        redis.zscore("celeriac:{probe}:ids", name),
    )


def test_a_document_is_written_because_it_changed_and_only_then(engine):
    in_one_batch, redis = engine
    for _ in range(3):
        in_one_batch(change(id="kept", by=1), change(id="kept", by=1))
    assert stored(redis, "kept") == (6, 6, 6)
    before = redis.info()["rdb_changes_since_last_save"]
    in_one_batch(change(id="kept", by=0))
    assert redis.info()["rdb_changes_since_last_save"] == before


def test_an_op_that_fails_leaves_nothing_touches_no_other_and_names_its_line(engine):
    in_one_batch, redis = engine
    first, failed, alone, last = in_one_batch(
        change(id="a", by=1),
        change(id="a", by=10, fail=True),
        change(id="b", by=1, fail=True),
        change(id="a", by=1),
    )
    assert (first, last, stored(redis, "a"), stored(redis, "b")) == (None, None, (2, 2, 2), None)
    assert isinstance(alone, OpFailed)
    assert re.search(r"probe\.change .* probe\.lua:5: attempt to index .* from probe\.lua:14", str(failed))


def test_a_write_that_redis_would_refuse_fails_its_op_before_any_other_is_made(engine):
    in_one_batch, redis = engine
    redis.set("celeriac:{probe}:events:spoilt", "not a list")
    failed, fine = in_one_batch(change(id="spoilt", by=1), change(id="fine", by=1))
    assert "holds a string" in str(failed) and fine is None
    assert (redis.exists("celeriac:{probe}:run:spoilt"), stored(redis, "fine")) == (0, (1, 1, 1))


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["add", "add", "remove", "count", "first"]),
        st.sampled_from("abcdefgh"),
        st.integers(0, 5),
    ),
    max_size=25,
)


@given(st.lists(STEPS, max_size=4))
def test_a_sorted_set_reads_its_own_changes_as_redis_would(engine, batches):
    in_one_batch, redis = engine
    redis.delete("celeriac:{probe}:ids")
    model = {}
    for steps in batches:
        expected = []
        for kind, member, score in steps:
            if kind == "add":
                model[member] = score
            elif kind == "remove":
                model.pop(member, None)
            else:
                lowest = sorted((s, m) for m, s in model.items() if s <= score)[:3]
                expected.append(str(len(model)) if kind == "count" else "".join(m for _, m in lowest))
        assert in_one_batch(on_sorted(steps=steps)) == [" ".join(expected)]
    assert {m.decode(): s for m, s in redis.zrange("celeriac:{probe}:ids", 0, -1, withscores=True)} == model
