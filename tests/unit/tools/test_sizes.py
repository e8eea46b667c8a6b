"""The flags that take a size accept every form that the first release's two parsers did."""

import pytest

from ucm_adapt.cli import bench, store


def spellings(prefix):
    return [spell(prefix + rest) for rest in ("", "b", "ib") for spell in (str.lower, str.upper)]


@pytest.mark.parametrize(("prefix", "shift"), [("k", 10), ("m", 20), ("g", 30), ("t", 40)])
def test_a_prefix_is_a_power_of_1024(prefix, shift):
    for unit in spellings(prefix):
        assert bench.size(f"012{unit}") == store.size(f"012{unit}") == 12 << shift
        assert store.size(f"1.5 {unit}") == 3 << (shift - 1)


def test_bytes_need_a_unit_only_where_a_mistake_would_remove_blocks():
    assert bench.size("4096") == store.size("4096B") == store.size("4096.9 b") == 4096
    assert store.size("0") == 0
