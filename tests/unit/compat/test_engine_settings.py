"""What a table does with a launch's settings. The engine suites test it on real launches."""

import pytest

from ucm_adapt.compat.settings.launch import Setting, is_default, judge
from ucm_adapt.compat.settings.table import Key, Treatment, parse, table_of
from ucm_adapt.errors import MatrixError

ENGINES = ("vllm", "sglang")
# The values that a rule's `by` may have, for each class.
OTHER_CODE = {
    Treatment.HARMLESS: set(),
    Treatment.REFUSED: {"support"},
    Treatment.KEYED: {
        *("namespace", "model config", "weights", "layout", "tokens", "image", "video", "adapter"),
    },
}


def outcome_of(name, value, group="model", engine="sglang"):
    return judge(engine, [Setting(name, group, value, is_default=False)])


def test_an_entry_cannot_have_two_classes():
    group = 'reason = ""\nvalues.dtype = ["half"]\n'
    with pytest.raises(MatrixError, match="dtype=half is classed twice"):
        parse(f"[[keyed]]\n{group}[[harmless]]\n{group}")


@pytest.mark.parametrize("engine", ENGINES)
def test_every_rule_has_a_reason_and_names_code_that_exists(engine):
    for rule in table_of(engine).rules.values():
        assert rule.reason.endswith(".")
        assert rule.by in {None, *OTHER_CODE[rule.treatment]}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_table_refuses_or_keys_each_entry_that_names_no_other_code(engine):
    table = table_of(engine)
    for entry, rule in table.rules.items():
        outcome = outcome_of(entry.setting, entry.value or True, engine=engine)
        acts = rule.by is None
        assert bool(outcome.refused) == (acts and rule.treatment is Treatment.REFUSED), entry
        keys = entry.setting in outcome.keyed[rule.into]
        assert keys == (acts and rule.treatment is Treatment.KEYED), entry
        assert not outcome.unclassed


def test_an_unclassed_setting_is_keyed_without_showing_its_value():
    outcome = outcome_of("vault_token", "hunter2")
    assert outcome.unclassed == ["setting vault_token"]
    assert "hunter2" not in repr(outcome)
    assert outcome.keyed != outcome_of("vault_token", "hunter3").keyed


def test_a_group_that_is_not_about_kv_needs_no_classes():
    assert outcome_of("vault_token", "hunter2", group="serving") == judge("sglang", [])


def test_an_unclassed_value_is_treated_like_its_settings_other_values():
    assert outcome_of("kv_cache_dtype", "int2").refused == ["--kv-cache-dtype int2"]
    assert outcome_of("mamba_backend", "new").keyed[Key.NAMESPACE] == {"mamba_backend": "new"}
    # Other code already keys a plugin's quantisation or backend, so the table adds nothing.
    assert outcome_of("quantization", "ascend") == judge("sglang", [])
    assert outcome_of("attention_backend", "of_a_plugin") == judge("sglang", [])


def test_an_empty_collection_counts_as_a_default_factorys_value():
    factory = object()
    assert is_default({}, factory) and not is_default({"a": 1}, factory)
    assert is_default(16, 16) and not is_default(0, 16)
