"""Two servers that differ only in --context-length share pages, unless the model reads it."""

import importlib

import pytest

from ucm_adapt.sglang.namespace.equivalence import normalizer_for

pytestmark = pytest.mark.full

MODEL = """\
import torch

class Model(torch.nn.Module):
    def positions(self, config):
        return config.{entry}
"""


@pytest.mark.parametrize(
    ("entry", "is_harmless"), [("max_position_embeddings", True), ("context_len", False)]
)
def test_the_length_is_harmless_unless_the_model_reads_it(
    tmp_path, monkeypatch, entry, is_harmless
):
    """The model is a stand-in: those of SGLang that read the length need GPU kernels to import."""
    (tmp_path / f"reads_{entry}.py").write_text(MODEL.format(entry=entry))
    monkeypatch.syspath_prepend(tmp_path)
    normalize = normalizer_for(importlib.import_module(f"reads_{entry}").Model())
    short, long = (normalize({"model_config": {"context_len": length}}) for length in (1, 2))
    assert (short == long) == is_harmless
