"""Each published launch in docs/models.md is cached under SGLang's newest tested release."""

import pytest

from tests.most_served import MODELS
from tests.scenarios.doctor_model import check_published_launch
from ucm_adapt.compat import matrix

# Older releases lack some of the models, and some of the flags.
__test__ = matrix.installed_release("sglang") >= matrix.load()["sglang"].releases[-1]


@pytest.mark.full
@pytest.mark.parametrize("served", MODELS, ids=lambda served: served["name"])
def test_the_published_launch_is_cached(served, tmp_path):
    check_published_launch("sglang", served, tmp_path)
