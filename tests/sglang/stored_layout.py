"""Compares the KV in a store's chunks, read by their own description, with that of transformers."""

import torch
import transformers

from tests.layouts import reference_kv, stored_kv


def assert_describes_the_models_kv(files, model, tokens):
    """`files` are all the chunks of `tokens`, from every pool and shard, and are not compressed."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    found, expected = stored_kv(files), reference_kv(loaded, tokens)
    assert found.keys() == expected.keys() != set()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
