"""Compares our settings tables with the source of every tested release."""

import functools

import pytest

from tests.releases.published import RUN, fetched
from ucm_adapt.check.diff.engine_settings import declared, new_settings
from ucm_adapt.check.findings import UNCLASSED
from ucm_adapt.compat.settings.table import table_of


@functools.cache
def entries_of(engine, version):
    return declared(fetched(engine, version), table_of(engine))


@pytest.mark.parametrize(
    ("engine", "version"), [(e.name, str(v)) for e in RUN.values() for v in e.tested]
)
def test_every_setting_and_value_is_classed(engine, version):
    rules = table_of(engine).rules
    assert [str(entry) for entry in entries_of(engine, version) if entry not in rules] == []


@pytest.mark.parametrize("engine", RUN)
def test_the_table_names_nothing_that_no_release_has(engine):
    entries = {
        entry for version in RUN[engine].tested for entry in entries_of(engine, str(version))
    }
    known = entries | {entry._replace(value=None) for entry in entries}
    assert [str(entry) for entry in table_of(engine).rules if entry not in known] == []


@pytest.mark.parametrize("engine", RUN)
def test_each_keyed_variable_is_one_that_a_release_reads(engine):
    ends = [fetched(engine, RUN[engine].tested[i]).sources for i in (-1, 0)]
    for name in table_of(engine).variables:
        assert any(name.encode() in file.data for sources in ends for file in sources.values())


def test_diff_names_the_8_bit_mamba_states():
    oldest, newest = (fetched("vllm", RUN["vllm"].tested[i]) for i in (0, -1))
    added = {str(setting): setting.treatment for setting in new_settings(oldest, newest)}
    assert added["CacheConfig.mamba_ssm_cache_dtype=int8"] == "refused"
    assert added["CacheConfig.mamba_ssm_cache_dtype=fp8"] == "refused"
    assert UNCLASSED not in added.values()
