"""Reads KV out of chunks' files by docs/format.md alone, with no engine and no ucm-adapt."""

import json
import math
import struct
from typing import NamedTuple

import torch

_NAMES = ("layer", "head", "token", "channel")


class Key(NamedTuple):
    """Names a tensor of `[tokens, channels]`. `kind` is "key", "value", "latent" or "rotary"."""

    layer: int
    head: int
    kind: str
    draft: bool = False


def decode(text, block):
    """Returns the tensors, by `Key`, in the bytes of one block whose layout is `text`."""
    found, at = {}, 0
    for array in json.loads(text)["arrays"]:
        if "opaque" in array:
            at += array["opaque"]
            continue
        names, lengths = zip(*array["axes"], strict=True)
        dtype = getattr(torch, array["dtype"])
        size = math.prod(lengths) * dtype.itemsize
        stored = torch.frombuffer(bytearray(block[at : at + size]), dtype=dtype).view(lengths)
        at += size
        # The sort is stable, so the digits of one index stay in their order.
        order = sorted(range(len(names)), key=lambda axis: _NAMES.index(names[axis]))
        shape = [math.prod(n for name, n in array["axes"] if name == each) for each in _NAMES]
        kinds, counts = zip(*array["channels"], strict=True)
        for layer, heads in zip(array["layers"], stored.permute(order).reshape(shape), strict=True):
            for head, rows in enumerate(heads.float(), array["heads"]["first"]):
                for kind, values in zip(kinds, rows.split(counts, dim=-1), strict=True):
                    found[Key(layer, head, kind, array["draft"])] = values
    assert at == len(block)
    return found


def read_chunk(path):
    """Returns an uncompressed chunk's layout, and the bytes of each block by its position."""
    data = path.read_bytes()
    (parts,) = struct.unpack_from("<I", data, 20)
    first, blocks, _, layout_size = struct.unpack_from("<QIII", data, 88)
    entries = [struct.unpack_from("<QQ", data, 160 + 48 * part) for part in range(parts)]
    pieces = [(offset, size // blocks) for offset, size in entries]
    by_position = {
        first + block: b"".join(data[at + block * n : at + (block + 1) * n] for at, n in pieces)
        for block in range(blocks)
    }
    return data[160 + 48 * parts :][:layout_size].decode(), by_position


def stored_kv(paths):
    """Joins the described KV of one prompt's chunks, from all groups and shards, by `Key`."""
    blocks = {}
    for text, by_position in map(read_chunk, paths):
        for position, block in by_position.items() if text else ():
            for key, values in decode(text, block).items():
                blocks.setdefault(key, {})[position] = values
    return {key: torch.cat([each[at] for at in sorted(each)]) for key, each in blocks.items()}


@torch.inference_mode()
def reference_kv(model, tokens):
    """The keys and values that a model of transformers computes in its attention layers."""
    found = {}
    cache = model(torch.tensor([tokens]), use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        for kind in ("key", "value"):
            if (tensor := getattr(layer, f"{kind}s", None)) is not None and tensor.numel():
                found |= {Key(index, head, kind): rows for head, rows in enumerate(tensor[0])}
    return found
