"""A successor is offered only where it is a likely one."""

import pytest


def hints(bench, engine, code):
    (finding,) = bench.plugin(engine, code).findings
    return [symbol.removeprefix("motor.") for symbol in finding.moved_to]


@pytest.mark.parametrize(
    ("gone", "members", "expected"),
    [
        ("cache_spec", ["cache_specs"], ["cache_specs"]),
        ("req_id", ["request_id", "seq_id"], ["request_id"]),
        ("num_heads_kv", ["num_heads", "num_kv_heads"], ["num_kv_heads"]),
        ("size", ["_size", "max_size"], ["_size"]),
        ("free", ["free_blocks"], ["free_blocks"]),
        ("free", ["free_blocks", "free_slots"], []),
        ("kv_cache_config", ["cache_config"], []),
        ("bind_kv_cache", ["init_kv_cache"], []),
    ],
)
def test_a_rename_keeps_the_words(bench, gone, members, expected):
    engine = "class A:\n" + "".join(f" {member}: int\n" for member in members)
    found = hints(bench, engine, f"from motor.core import A\nA().{gone}")
    assert found == [f"core:A.{name}" for name in expected]


def test_an_attribute_moves_into_a_part_of_the_object_and_not_into_a_stranger(bench):
    stranger = {"vendored.py": "class Tracker:\n mm_positions: list"}
    code = "from motor.core import Request\nRequest().mm_positions"
    assert hints(bench, {"core.py": "class Request:\n id: str", **stranger}, code) == []
    core = "class Inputs:\n mm_positions: list\nclass Request:\n inputs: Inputs"
    assert hints(bench, {"core.py": core, **stranger}, code) == ["core:Inputs.mm_positions"]


def test_of_several_namesakes_only_a_nearest_one_is_offered(bench):
    engine = {"models/a.py": "class Attention: ...", "models/b.py": "class Attention: ..."}
    code = "from motor.attention import Attention"
    assert hints(bench, engine, code) == []
    engine["layers/attention.py"] = "class Attention: ..."
    assert hints(bench, engine, code) == ["layers.attention:Attention"]
