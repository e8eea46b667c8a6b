"""Finding new settings in made-up releases of vLLM and SGLang, with our real settings tables."""

import json

import pytest

from tests.unit.check.synthetic import write, write_wheel
from ucm_adapt.check.diff.engine_settings import declared, new_settings
from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.source import targets
from ucm_adapt.cli import main
from ucm_adapt.compat.settings.table import table_of

OTHERS = "".join(
    f"class {group}:\n    {field}\n"
    for group, field in {
        "ModelConfig": "seed: int = 0",
        "AttentionConfig": "use_non_causal: bool = False",
        "MambaConfig": "enable_stochastic_rounding: bool = False",
        "LoRAConfig": "max_loras: int = 1",
        "MultiModalConfig": "language_model_only: bool = False",
    }.items()
)
CACHE = """
MambaDType = Literal["auto", "float32"]
class CacheConfig:
    LIMIT: ClassVar[int] = 3
    passed_on: InitVar[int] = 0
    block_size: int = 16
    mamba_ssm_cache_dtype: MambaDType = "auto"
"""


def vllm(cache=CACHE, **modules):
    files = {"__init__": "", "config/others": OTHERS, "config/cache": cache, **modules}
    return {f"vllm/{name}.py": text for name, text in files.items()}


@pytest.fixture
def release(tmp_path_factory):
    def release(files):
        root = write(tmp_path_factory.mktemp("release"), files)
        return targets.open_release(str(root), ["vllm", "sglang"], "9.0")

    return release


@pytest.fixture
def added(release):
    def added(files):
        return {str(s): s.treatment for s in new_settings(release(vllm()), release(files))}

    return added


def test_unchanged_settings_are_not_listed(added):
    assert added(vllm()) == {}


def test_new_settings_and_values_are_named_with_their_classes(added):
    cache = CACHE.replace('"float32"', '"float32", "int8", "int2"')
    cache += "    gpu_memory_utilization: float = 0.9\n    state_key: str = ''\n"
    assert added(vllm(cache)) == {
        "CacheConfig.mamba_ssm_cache_dtype=int2": "not classed",
        "CacheConfig.state_key": "not classed",
        "CacheConfig.mamba_ssm_cache_dtype=int8": "refused",
        "CacheConfig.gpu_memory_utilization": "harmless",
    }


@pytest.mark.parametrize(
    ("hint", "above"),
    [
        ('Literal["int2"] | None', ""),
        ('Optional[typing.Literal["int2"]]', ""),
        ('Union[Old, Literal["int2"]]', "Old = str"),
        ('Literal["auto", More]', 'More: TypeAlias = Literal["int2"]'),
        (
            '"Kinds | None"',
            "if TYPE_CHECKING:\n    from ..kinds import Kinds\nelse:\n    Kinds = Any",
        ),
        ("Annotated[Other, Field()]", "from vllm.kinds import Kinds as Other"),
        ("Kind", "class Kind(str, Enum):\n    int2 = 'a'\n    _hidden = 1"),
    ],
)
def test_values_are_found_however_the_type_is_written(added, hint, above):
    cache = above + CACHE.replace(": MambaDType", f": {hint}")
    found = added(vllm(cache, kinds='Kinds = Literal["int2"]'))
    assert found == {"CacheConfig.mamba_ssm_cache_dtype=int2": "not classed"}


def test_a_group_that_has_gone_elsewhere_is_not_passed_over(added):
    assert added(vllm("")) == {"CacheConfig.*": "not classed"}


@pytest.mark.parametrize(
    ("cache", "said"),
    [
        ("class (", "cannot read the settings in"),
        ("MambaDType = MambaDType" + CACHE, "nested too deeply"),
    ],
)
def test_settings_that_cannot_be_read_are_an_error(added, cache, said):
    with pytest.raises(TargetError, match=f"(?=.*{said}).*config/cache.py"):
        added(vllm(cache))


FLAT = """
TYPES = ["auto"]
class ServerArgs:
    kv_cache_dtype: A[str, Arg(choices=TYPES + ["int2"] + found()), NS("model")] = "auto"
    port: A[int, "It is not about KV.", NS("serving")] = 1
    sinks: A[int, "It is in a new group.", NS("exec.attention")] = 0
"""
GROUPED = """
from sglang.srt.choices import TYPES
class Model(Struct):
    _NS_PATH = "model"
    kv_cache_dtype: A[str, Arg(choices=[*TYPES, "int2", *found()])] = "auto"
class Serving(Struct):
    _NS_PATH = "serving"
    port: A[int, "It is not about KV."] = 1
class Attention(Struct):
    _NS_PATH = "exec.attention"
    sinks: A[int, "It is in a new group."] = 0
"""


@pytest.mark.parametrize(
    "modules",
    [
        {"server_args": FLAT},
        {"server_args": "from .own import Model", "own": GROUPED, "choices": 'TYPES = ["auto"]'},
        {"arg_groups/fields/all": GROUPED, "choices": 'BUILT = ("auto",)\nTYPES = list(BUILT)'},
    ],
)
def test_sglangs_flags_are_read_from_one_class_or_from_groups(release, modules):
    files = {f"sglang/srt/{name}.py": text for name, text in modules.items()}
    entries = declared(release(files | {"sglang/__init__.py": ""}), table_of("sglang"))
    types = [f"kv_cache_dtype={value}" for value in ("auto", "int2", "<found()>")]
    assert list(map(str, entries)) == [*types, "sinks"]


@pytest.mark.full
def test_diff_leads_with_what_is_not_classed(tmp_path, capsys):
    newer = vllm(CACHE.replace('"float32"', '"float32", "int8", "int2", "int3"'))
    wheels = [
        str(write_wheel(tmp_path / f"{version}.whl", files, "vllm", version))
        for version, files in (("9.0", vllm()), ("9.1", newer))
    ]
    assert main(["diff", *wheels]) == 0
    shown = capsys.readouterr().out
    assert shown.split("\n\n")[1].splitlines() == [
        "Settings and values that we have not classed (2)",
        "  CacheConfig.mamba_ssm_cache_dtype (int2, int3)",
    ]
    assert "  CacheConfig.mamba_ssm_cache_dtype (int8): refused" in shown
    assert "CacheConfig.mamba_ssm_cache_dtype=int8: refused. vLLM has" in shown
    assert main(["diff", *wheels, "--format=json"]) == 0
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert [setting["value"] for setting in settings] == ["int2", "int3", "int8"]
