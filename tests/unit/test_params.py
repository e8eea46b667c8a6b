"""What a request's `kv_transfer_params` allow, in our own keys and in other connectors'."""

import pytest

from ucm_adapt.params import MAX_KEYS, NO_PARAMS, read_params


def read(given):
    warnings = []
    return read_params(given, warnings.append), warnings


@pytest.mark.parametrize(
    ("given", "loads", "saves"),
    [
        ({"ucm_save": False}, True, False),
        ({"ucm_load": False}, False, True),
        ({"lmcache.skip_save": True}, True, False),
        ({"lmcache.skip_save": "true"}, True, False),
        ({"lmcache.skip_save": False}, True, True),
        ({"lmcache.skip_save": True, "ucm_save": True}, True, False),
        ({"max_offload_tokens": 0}, True, False),
        ({"max_offload_tokens": None}, True, True),
        ({"max_load_tokens": 0}, False, True),
        ({"kv_load_tiers": []}, False, True),
        ({"kv_load_tiers": [{"medium": "CPU"}]}, False, True),
        ({"kv_load_tiers": [{"medium": "CPU"}, {"medium": "storage"}]}, True, True),
        ({"kv_load_tiers": [{"locality": "REMOTE"}]}, True, True),
        ({"do_remote_decode": True, "remote_host": None, 7: 7}, True, True),
    ],
)
def test_an_opt_out_is_honoured_without_a_warning(given, loads, saves):
    params, warnings = read(given)
    assert (params.load, params.save, warnings) == (loads, saves, [])


def test_limits_are_read_in_tokens():
    params, _ = read({"max_offload_tokens": 40, "max_load_tokens": 10**400})
    assert params == NO_PARAMS._replace(max_saved_tokens=40)


@pytest.mark.parametrize(
    ("given", "loads", "saves", "named"),
    [
        ({"ucm_safe": False}, True, False, "unknown key 'ucm_safe'"),
        ({"UCM_SAVE": False}, True, False, "unknown key 'UCM_SAVE'"),
        ({"ucm.skip_save": True}, True, False, "unknown key 'ucm.skip_save'"),
        ({"max_offload_tokens": "0"}, True, False, "max_offload_tokens"),
        ({"max_offload_tokens": True}, True, False, "max_offload_tokens"),
        ({"max_load_tokens": -1}, False, True, "max_load_tokens"),
        ({"kv_load_tiers": "STORAGE"}, False, True, "kv_load_tiers"),
        ({"kv_load_tiers": [{"medium": "tape"}]}, False, True, "kv_load_tiers"),
        ({"lmcache.tag.user": "ann"}, False, False, "cache_salt"),
    ],
)
def test_a_bad_value_warns_and_turns_loads_or_saves_off(given, loads, saves, named):
    params, (warning,) = read(given)
    assert (params.load, params.save) == (loads, saves) and named in warning


class NotIterable(dict):
    """Fails the test if anything iterates over it."""

    def __iter__(self):
        raise AssertionError("the keys were iterated over")

    keys = items = values = __iter__


def test_too_many_keys_are_not_iterated_over():
    keys = dict.fromkeys(map(str, range(MAX_KEYS)))
    assert read(keys) == (NO_PARAMS, [])
    params, (warning,) = read(NotIterable(keys | {"ucm_load": False}))
    assert not (params.load or params.save) and f"at most {MAX_KEYS}" in warning


class Huge(str):
    """Stands for megabytes of text. Working on more than a slice of it fails the test."""

    def lower(self):
        raise AssertionError("the whole text was read")

    upper = strip = encode = __str__ = __repr__ = lower


class LongList(list):
    __iter__ = NotIterable.__iter__


@pytest.mark.parametrize(
    "given",
    [
        {Huge("ucm_" * 100): 1},
        {"ucm_save": Huge("no")},
        {"ucm_last_block": Huge("f" * 100)},
        {"max_offload_tokens": Huge("1")},
        {"kv_load_tiers": [{"medium": Huge("x" * 100)}]},
        {"kv_load_tiers": LongList([{}] * (MAX_KEYS + 1))},
    ],
    ids=range(6),
)
def test_a_huge_key_or_value_is_not_read_whole(given):
    _, (warning,) = read(given)
    assert len(warning) < 200
