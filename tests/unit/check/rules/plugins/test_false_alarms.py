"""Plugin code that looks broken and is not. Each case is paired with one that really is."""

import pytest

from tests.unit.check.synthetic import finding_lines

ENGINE = """
import abc, logging, torch
from typing import Generic, Protocol, TypeVar

class Request:
    features: list
    def size(self): ...
    @property
    def length(self): ...
class NewRequest:
    req_id: str
class Step:
    new: list[NewRequest]
    running: list[Request]

class _Logger(logging.Logger): ...
def init_logger(name) -> _Logger: ...

class LayerLike(Protocol):
    scale: float
class Marker(abc.ABC): ...
class Layer(torch.nn.Module):
    def __init__(self):
        self.layer_name = ""
        self.register_buffer("table", None)

class Metadata:
    def __init__(self, count): ...
M = TypeVar("M", bound=Metadata)
class Builder(Generic[M]):
    def __init__(self, kind: type[M]):
        self.kind = kind

class Backend(abc.ABC):
    @staticmethod
    @abc.abstractmethod
    def name(): ...
    @staticmethod
    @abc.abstractmethod
    def impl(): ...
class Recurrent(Backend):
    @staticmethod
    def name(): ...

class Runner:
    def __init__(self, config):
        self.request = Request()
    def start(self): self.prepare(1, 2)
    def prepare(self, size, count): ...
    def load(self, dummy=False): ...
class Worker:
    def load(self, runner: Runner): runner.load(dummy=True)

def pad(shared, hidden): ...
"""
HEAD = "import inspect, motor\nfrom motor import core\nfrom motor.core import *\n"
GONE = "from motor.core import gone"


def worst_severity(workspace, code):
    """Return the most severe of `broken`, `undecided` and `note`, or None without a finding."""
    files = code if isinstance(code, dict) else {"addon.py": HEAD + code}
    found = {finding.severity.value for finding in workspace.plugin(ENGINE, files).findings}
    return next((s for s in ("broken", "undecided", "note") if s in found), None)


@pytest.mark.parametrize(
    "body",
    [
        "if getattr(r, 'NAME', None): r.positions",
        "if r.features: pass\n elif getattr(r, 'NAME', None) is not None: r.positions",
        "return getattr(r, 'NAME', False) and r.positions",
        "return r.positions if hasattr(r, 'NAME') else None",
        "return [r.positions for _ in r.features if hasattr(r, 'NAME')]",
        "old = getattr(r, 'NAME', None)\n if old is None: return\n r.positions",
        "if not hasattr(r, 'NAME'): return\n r.positions",
        "for _ in getattr(r, 'NAME', ()): r.positions",
        "if OLD: r.positions\nOLD = hasattr(Request, 'NAME')",
        "if is_old(): r.positions\ndef is_old() -> bool: return hasattr(Request, 'NAME')",
    ],
)
def test_a_feature_test_that_fails_guards_all_behind_it(workspace, body):
    code = f"def f(r: Request):\n {body}"
    assert worst_severity(workspace, code.replace("NAME", "hashes")) == "note"
    assert worst_severity(workspace, code.replace("NAME", "features")) == "broken"


@pytest.mark.parametrize(
    "code",
    [
        "def f(r: Request):\n get = getattr(r, 'NAME', None)\n if get is None: get = r.old",
        "def f(r: Request): return r.features if hasattr(r, 'NAME') else r.old",
    ],
)
def test_a_feature_test_that_succeeds_guards_its_fallback(workspace, code):
    assert worst_severity(workspace, code.replace("NAME", "size")) == "note"
    assert worst_severity(workspace, code.replace("NAME", "absent")) == "broken"


@pytest.mark.parametrize(
    "code",
    [
        "try:\n from motor.core import NAME\n OLD = True\nexcept ImportError:\n OLD = False\n"
        "def f(r: Request):\n if OLD: r.positions",
        "def f(r: Request):\n try: from motor.core import NAME\n except ImportError: return\n"
        " r.positions",
    ],
)
def test_a_failed_import_guards_what_depends_on_it(workspace, code):
    assert worst_severity(workspace, code.replace("NAME", "Legacy")) == "note"
    assert worst_severity(workspace, code.replace("NAME", "Step")) == "broken"


@pytest.mark.parametrize(
    "test",
    [
        "'mode' in inspect.signature(pad).parameters",
        "'mode' in PARAMETERS",
        "'mode' in dir(Request)",
        "takes(pad, 'mode')",
    ],
)
def test_reflection_on_the_engine_is_a_guard(workspace, test):
    code = "PARAMETERS = inspect.signature(pad).parameters\ndef takes(f, name) -> bool: ...\n"
    assert (
        worst_severity(workspace, f"{code}def f(): return pad(1, 2, mode=1) if {test} else 0")
        == "note"
    )
    assert (
        worst_severity(workspace, f"{code}def f(x): return pad(1, 2, mode=1) if 'a' in x else 0")
        == "broken"
    )


@pytest.mark.parametrize(
    "code",
    [
        f"@version_range('==V')\ndef f():\n {GONE}",
        f"RANGE = '>=V,<=V'\nclass A:\n @version_range(RANGE)\n def f(self):\n  def g(): {GONE}",
        f"@requires_motor_version('==V')\nclass A:\n def f(self): {GONE}",
        f"def f(self):\n if not Range('==V').contains(self.detected_version): return\n {GONE}",
        f"if Version(motor_version) == Version('V'): {GONE}",
        "def f(r: Request): return motor_version_is('V') and r.old",
        "def f(r: Request): return 0 if not motor_version_is('V') else r.old",
        "def f(r: Request):\n old = r.features if motor_version_is('V') else []\n if old: r.old",
        f"if motor_version_is('V'): OLD = True\nelse: OLD = False\ndef f():\n if OLD: {GONE}",
        "def f(r: Request, fill):\n old: list = []\n if motor_version_is('V'): fill(old)\n"
        " if old and fill: r.old",
        "def f(r: Request):\n plans = {}\n if motor_version_is('V'): plans[1] = 2\n"
        " if plans.get(1) is not None: r.old",
        f"match motor_version:\n case 'V': {GONE}",
        f"def old(): inner()\ndef inner(): {GONE}\nif motor_version_is('V'): old()",
        "if motor_version_is('V'):\n class Mine(Runner):\n  def prepare(self): ...",
    ],
)
def test_code_for_another_version_is_a_note_and_code_for_this_one_is_checked(workspace, code):
    def on(version):
        return worst_severity(
            workspace, code.replace("'V", f"'{version}").replace("=V", f"={version}")
        )

    assert (on("1.0"), on("2.0")) == ("note", "broken")


@pytest.mark.parametrize("decorator", ["require_torch_version('<1')", "retry('<1')", "cache"])
def test_other_decorators_guard_nothing(workspace, decorator):
    assert worst_severity(workspace, f"@{decorator}\ndef f(): {GONE}") == "broken"


def test_a_list_that_this_release_may_fill_guards_nothing(workspace):
    code = "def f(r: Request):\n old = []\n if motor_version_is('1'): old.append(1)\n"
    assert worst_severity(workspace, f"{code} old.append(2)\n if old: r.old") == "broken"


def test_a_module_that_only_another_version_imports_is_a_note(workspace):
    gated = "if motor_version_is('1.0'): import addon.old\n"
    files = {"addon/__init__.py": gated, "addon/old.py": GONE}
    assert worst_severity(workspace, files) == "note"
    assert worst_severity(workspace, files | {"addon/main.py": "from addon import old"}) == "broken"


@pytest.mark.parametrize(
    ("code", "name", "expected"),
    [
        ("init_logger(__name__).X", "handlers", None),
        ("def f(layer: LayerLike): layer.X", "layer_name", "note"),
        ("def f(marker: Marker): marker.X", "req_id", "note"),
        ("def f(r: Request): r.X\ndef g(s: Step): f(s.new[0])", "req_id", "note"),
        ("def f(rs: list[Request]): rs[0].X\ndef g(s: Step): f(s.new)", "req_id", "note"),
        ("def f(self: Request): self.X\ndef g(self: Request): self.mine = 1", "mine", "note"),
        ("def f(r: Request): r.X\nfor n in ('a', 'b'): setattr(Request, n, 1)", "b", "note"),
        (
            "def f(r: Runner): r.X\nclass MyRunner:\n more = 1\n def start(self): ...",
            "more",
            "note",
        ),
        (
            "class Mine(Runner):\n def f(self): self.X\nclass Better(Runner):\n extra = 1\n"
            "core.Runner = Better",
            "extra",
            "note",
        ),
    ],
)
def test_an_object_may_have_more_than_its_declared_type(workspace, code, name, expected):
    assert worst_severity(workspace, code.replace("X", name)) == expected
    assert worst_severity(workspace, code.replace("X", "nowhere")) in ("broken", "undecided")


@pytest.mark.parametrize("test", ["if type(r) is Own", "is_own = isinstance(r, Own)\n if is_own"])
def test_a_test_of_the_type_says_what_an_object_is(workspace, test):
    code = f"class Own: a = 1\ndef f(r: Request):\n {test}: "
    assert worst_severity(workspace, code + "r.a") is None
    assert worst_severity(workspace, code + "pass\n else: r.a") == "broken"


def test_a_copy_of_an_older_class_is_not_a_duck_type(workspace):
    copy = "class Request:\n old = 1\n def size(self): ..."
    use = HEAD + "def f(r: Request): r.old"
    assert worst_severity(workspace, {"copy.py": copy, "addon.py": use}) == "broken"


def test_an_annotation_is_trusted_if_any_call_agrees_with_it(workspace):
    code = "def f(r: Request): r.req_id\ndef g(s: Step): f(s.new[0]), f(s.running[0])"
    assert worst_severity(workspace, code) == "broken"


def test_a_torch_module_has_torchs_members_and_its_registered_buffers(workspace):
    assert (
        worst_severity(workspace, "def f(layer: Layer): layer.table, layer.named_parameters()")
        is None
    )
    assert worst_severity(workspace, "def f(layer: Layer): layer.nowhere") == "undecided"


@pytest.mark.parametrize(
    ("use", "provision", "expected"),
    [
        ("Runner(1, mode=2)", "Runner.__init__ = print", "note"),
        ("def f(r: Request): r.size(1)", "class Mine(Request):\n def size(self, n=0): ...", "note"),
        ("def f(r: Request): r.length = 1", "class Mine(Request):\n length: int = 0", "note"),
        (
            "class Mine(Runner):\n def f(self): self.request.mine",
            " def __init__(self, config): self.request = Own()\nclass Own: mine = 1",
            None,
        ),
        (
            "class A:\n def f(self, r: Request):\n  if self.fast: r.old",
            " def __init__(self): self.fast = False",
            "note",
        ),
    ],
)
def test_what_the_plugin_provides_itself_is_no_break(workspace, use, provision, expected):
    assert worst_severity(workspace, f"{use}\n{provision}") == expected
    assert worst_severity(workspace, use) == "broken"


def test_a_type_variable_is_what_the_subclass_puts_in_its_place(workspace):
    code = "class Own(Metadata):\n def __init__(self, mask): ...\n"
    code += "class Mine(Builder[Own]):\n def build(self): self.kind(mask=1)"
    assert worst_severity(workspace, code) is None
    assert worst_severity(workspace, code.replace("[Own]", "")) == "broken"


def test_a_class_that_takes_the_name_of_its_base_is_what_the_module_exports(workspace):
    engine = {
        "base.py": "class Layer:\n def __init__(self, a): ...\n def run(self): ...",
        "core.py": "from motor.base import Layer\nclass Layer(Layer):\n def __init__(self, b): ...",
    }
    assert workspace.plugin(engine, "from motor.core import Layer\nLayer(b=1).run()").findings == []
    assert not workspace.plugin(engine, "from motor.core import Layer\nLayer(a=1)").fits


@pytest.mark.parametrize(
    ("override", "provision"),
    [
        ("def prepare(self, size): ...", " def start(self): self.prepare(1)"),
        ("def load(self): ...", "def main(): Mine(1).load()"),
        ("def prepare(self, size):\n  ", "  raise NotImplementedError"),
    ],
)
def test_an_override_may_differ_where_no_engine_call_reaches_it(workspace, override, provision):
    code = f"class Mine(Runner):\n {override}"
    assert worst_severity(workspace, f"{code}\n{provision}") == "note"
    assert worst_severity(workspace, code if code.endswith("...") else f"{code}pass") == "broken"


@pytest.mark.parametrize(
    "code",
    [
        "def prepare(self, size): ...\n def start(self): super().start()",
        "def prepare(self, size): ...\ndef main(m: Mine): Mine(1).prepare(1), m.start()",
        "def load(self): ...\nclass Outer(Runner):\n def load(self, dummy=0): Mine(1).load()",
    ],
)
def test_an_override_that_the_engine_still_reaches_is_broken(workspace, code):
    assert worst_severity(workspace, f"class Mine(Runner):\n {code}") == "broken"


@pytest.mark.parametrize(("annotation", "fits"), [("Config", True), ("Config | None", False)])
def test_a_default_for_what_the_engine_always_passes_is_for_older_ones(workspace, annotation, fits):
    engine = f"class Config: ...\nclass Base:\n def __init__(self, config: {annotation}): ..."
    code = "from motor.core import Base\nclass Mine(Base):\n def __init__(self, config=None):\n"
    code += "  if config is not None: super().__init__(config)\n  else: super().__init__()"
    assert workspace.plugin(engine, code).fits is fits


def test_a_call_behind_a_flag_reaches_only_a_class_that_sets_the_flag(workspace):
    engine = "class Base:\n towers = False\n def wrap(self, a, prefix=''): ...\n"
    engine += "def f(b: Base, on):\n if on and b.towers: b.wrap(1, prefix='x')"
    code = "from motor.core import Base\nclass Mine(Base):\n def wrap(self, a): ...\n"
    assert workspace.plugin(engine, code).fits
    assert not workspace.plugin(engine, code + " towers = True").fits


def test_a_static_override_may_differ_where_the_plugin_takes_over_its_caller(workspace):
    engine = "class Backend:\n @staticmethod\n def shape(a, dtype=None): ...\n"
    engine += "class Runner:\n def run(self, b: type[Backend]): b.shape(1, dtype=2)"
    code = "from motor.core import *\nclass Mine(Backend):\n @staticmethod\n def shape(a): ...\n"
    assert workspace.plugin(engine, code + "class Own(Runner):\n def go(self, b): b.shape(1)").fits
    assert not workspace.plugin(engine, code + "def go(b): b.shape(1)").fits


def test_a_static_method_that_the_engines_own_subclass_lacks_is_not_required(workspace):
    assert worst_severity(workspace, "class Mine(Recurrent): ...") == "note"
    assert (
        worst_severity(workspace, "class Mine(Backend):\n @staticmethod\n def impl(): ...")
        == "broken"
    )


def test_one_argument_named_like_another_parameter_is_no_reordering(workspace):
    assert worst_severity(workspace, "def f(other, routed): pad(other.hidden, routed)") == "note"
    assert worst_severity(workspace, "def f(hidden, shared): pad(hidden, shared)") == "broken"


def test_our_own_code_gets_no_suppressions(workspace):
    code = "from motor.core import Request\ndef f(r: Request): getattr(r, 'a', None) and r.b"
    assert finding_lines(workspace.ours(ENGINE, code)) == ["broken: attribute gone: Request.b"]
