"""Prints the table that opens docs/models.md."""

from tests.most_served import MODELS
from ucm_adapt.tools.output.units import size_text

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
SHARED = {
    "architecture": "Its architecture",
    "layers": "The same kinds of layer",
    "pools": "Only the same kinds of pool",
    "oracle": "Its pools, with the byte oracle",
}


def table():
    rows = [
        ("Model", "Engine", "Published flags", "Cached", "KV of a token", "Tested with"),
        ("---",) * 6,
        *(_row(model, engine) for model in MODELS for engine in ENGINES),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _row(model, engine):
    launch = model[engine]
    flags = f"`{launch['flags']}`" if launch["flags"] else "None"
    if "gpu" in launch:
        flags += f" on a {launch['gpu'].upper()}"
    path = launch["test"].partition("::")[0]
    page = "architectures.md" if path.startswith("sweep: ") else f"../{path}"
    return (
        f"**{model['name']}**" if engine == "vllm" else "",
        ENGINES[engine],
        flags,
        f"Yes, with `{launch['add']}`" if "add" in launch else "Yes",
        size_text(launch["token_bytes"]),
        f"[{SHARED[launch['tested_with']]}]({page})",
    )


if __name__ == "__main__":
    print(table(), end="")
