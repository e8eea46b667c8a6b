"""An adapter's digest is that of its checkpoint, as docs/format.md specifies it."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file
from vllm.lora.request import LoRARequest

from tests.cpu_engines.adapters import make_adapter
from tests.engines.support.llm import running_llm
from ucm_adapt.model.adapters import adapter_digest, tensors_digest
from ucm_adapt.vllm.worker import lora


def hashed(*fields):
    return hashlib.sha256(b"".join(len(f).to_bytes(8, "little") + f for f in fields)).digest()


def specified_digest(directory, dtype):
    """Rebuilds the digest of a float32 adapter whose scaling is 1, from the manual alone."""
    fields = []
    for name, tensor in sorted(load_file(directory / "adapter_model.safetensors").items()):
        header = json.dumps([name, "float32", list(tensor.shape)], separators=(",", ":"))
        fields += [header.encode(), hashlib.sha256(tensor.numpy().tobytes()).digest()]
    applied = b'{"dtype":"%s","scaling":1.0,"settings":{}}' % dtype.encode()
    return hashed(b"ucm-adapt keys 2", b"adapter", hashed(*fields), applied)


@pytest.mark.usefixtures("patched")
def test_vllm_hashes_the_tensors_as_the_checkpoint_has_them(model_of, store, tmp_path):
    directory = make_adapter(tmp_path / "adapter", model_of("dense"), seed=1)
    with running_llm(model_of("dense"), store, enable_lora=True, dtype="bfloat16") as engine:
        manager = engine.core.model_executor.driver_worker.model_runner.lora_manager
        report = lora.current_digest(manager, LoRARequest("any", 1, str(directory)))
    assert report[32:] == specified_digest(directory, "bfloat16")


def test_one_scaling_for_all_modules_is_the_same_however_it_is_given():
    def digest(scaling):
        return adapter_digest(bytes(32), scaling, torch.bfloat16)

    assert digest(2) == digest({"q": 2.0, "k": 2.0})
    assert len({digest(2), digest(1), digest({"q": 1, "k": 2}), digest({"q": 2, "k": 1})}) == 4


def test_a_tensors_name_type_shape_and_every_element_count():
    zeros, last = torch.zeros(4, 5000), torch.zeros(4, 5000)
    last[-1, -1] = 1
    others = [last, zeros.view(5000, 4), zeros.view(torch.int32), torch.tensor(0.0)]
    checkpoints = [{"a": zeros}, {"b": zeros}, *({"a": other} for other in others)]
    assert len(set(map(tensors_digest, checkpoints))) == len(checkpoints)
