"""A replacement for a missing symbol is suggested only if it is likely."""

import pytest


def hints(workspace, engine, code):
    (finding,) = workspace.plugin(engine, code).findings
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
def test_a_rename_keeps_the_words(workspace, gone, members, expected):
    engine = "class A:\n" + "".join(f" {member}: int\n" for member in members)
    found = hints(workspace, engine, f"from motor.core import A\nA().{gone}")
    assert found == [f"core:A.{name}" for name in expected]


def test_an_attribute_is_suggested_in_a_fields_class_but_not_in_an_unrelated_one(workspace):
    unrelated = {"vendored.py": "class Tracker:\n mm_positions: list"}
    code = "from motor.core import Request\nRequest().mm_positions"
    assert hints(workspace, {"core.py": "class Request:\n id: str", **unrelated}, code) == []
    core = "class Inputs:\n mm_positions: list\nclass Request:\n inputs: Inputs"
    assert hints(workspace, {"core.py": core, **unrelated}, code) == ["core:Inputs.mm_positions"]


def test_of_several_modules_with_the_name_only_the_nearest_is_suggested(workspace):
    engine = {"models/a.py": "class Attention: ...", "models/b.py": "class Attention: ..."}
    code = "from motor.attention import Attention"
    assert hints(workspace, engine, code) == []
    engine["layers/attention.py"] = "class Attention: ..."
    assert hints(workspace, engine, code) == ["layers.attention:Attention"]
