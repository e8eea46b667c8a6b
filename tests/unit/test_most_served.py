"""The table that opens docs/models.md says what tests/most_served/models.toml does."""

import re
from pathlib import Path

import pytest

from tests.most_served import MODELS
from tests.most_served.__main__ import ENGINES, table

ROOT = Path(__file__).parents[2]


def test_the_page_opens_with_the_table():
    page = (ROOT / "docs/models.md").read_text()
    first_table = re.search(r"(^\|.*\n)+", page, re.MULTILINE)[0]
    assert first_table == table(), "paste in what `python -m tests.most_served` prints"


@pytest.mark.parametrize("test", sorted({m[engine]["test"] for m in MODELS for engine in ENGINES}))
def test_each_test_that_is_named_exists(test):
    if architecture := test.partition("sweep: ")[2]:
        sweep = (ROOT / "docs/architectures.md").read_text().replace("\\*", "*")
        matched = sweep.partition("### Matched")[2].partition("###")[0]
        assert architecture in re.findall(r"[\w*]+", matched)
    else:
        path, name = test.split("::")
        assert f"def {name}(" in (ROOT / path).read_text()
