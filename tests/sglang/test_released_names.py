"""Code that was written against the last release can still import all that it did."""

from tests.released import names


def test_every_released_name_is_at_its_released_path():
    assert names.missing_names("sglang") == []


def test_every_name_in_the_manual_exists():
    assert names.missing_public_names("sglang") == []


def test_every_alias_leads_to_something():
    assert names.dangling_aliases("sglang") == []
