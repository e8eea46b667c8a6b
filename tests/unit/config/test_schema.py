"""A field that is made by `setting` is all that a key needs in order to be parsed."""

from dataclasses import dataclass

import pytest

from ucm_adapt.config.document import Node
from ucm_adapt.config.schema import honoured_section
from ucm_adapt.setting_fields import setting


@dataclass(frozen=True)
class Example:
    verbose: bool = setting(False)
    retries: int = setting(3, minimum=1, maximum=10)
    ratio: float = setting(0.5, maximum=1)
    mode: str = setting("fast", choices=("fast", "safe"))
    spill_gb: float | None = setting(None)
    buffer_mb: int = setting(8)
    spill_directory: str | None = setting(None)
    internal: int = 0


def parse(key, text):
    return honoured_section(Example)[key].parse(Node("ucm.yaml:1", text))


@pytest.mark.parametrize(
    ("key", "good", "value", "bad", "expected"),
    [
        ("verbose", "yes", True, "maybe", "true or false"),
        ("retries", "10", 10, "11", "a whole number from 1 to 10"),
        ("ratio", "0.25", 0.25, "2", "a number from 0 to 1"),
        ("mode", "Safe", "safe", "slow", '"fast" or "safe"'),
        ("spill_gb", "1Ti", 1024, "much", "a number of GiB"),
        ("buffer_mb", "1Gi", 1024, "1500Ki", "a whole number of MiB"),
        ("spill_directory", "/spill", "/spill", " ", "a path"),
    ],
)
def test_a_fields_name_type_and_limits_choose_its_parser(key, good, value, bad, expected):
    assert parse(key, good) == value
    with pytest.raises(ValueError, match=expected):
        parse(key, bad)


def test_a_plain_field_is_not_a_key():
    assert "internal" not in honoured_section(Example)


def test_a_type_without_a_parser_is_named():
    @dataclass
    class Odd:
        secret: bytes = setting(b"")

    with pytest.raises(TypeError, match="the setting secret has the type"):
        honoured_section(Odd)
