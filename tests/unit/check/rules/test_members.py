"""Members that keep their name but change their kind, such as a field that becomes read-only."""

import pytest

from tests.unit.check.synthetic import finding_lines

IMPORTS = "from dataclasses import InitVar, dataclass\nclass Block:\n number: int\n"
GETTER = "@property\n def size(self): ..."


def check(workspace, member, use, how="ours", decorator="@dataclass"):
    engine = f"{IMPORTS}{decorator}\nclass Pool:\n {member}"
    return finding_lines(getattr(workspace, how)(engine, f"from motor.core import Pool\n{use}"))


@pytest.mark.parametrize("declared", ["size: InitVar[int] = 0", "if TYPE_CHECKING:\n  size: int"])
def test_a_declaration_alone_is_no_field(workspace, declared):
    use = "def f(pool: Pool): pool.size"
    for how in ("ours", "plugin"):
        assert check(workspace, declared, use, how) == ["broken: field gone: Pool.size"]
    assert check(workspace, f"{declared}\n def fill(self): self.size = 1", use) == []


def test_an_init_only_field_can_be_passed(workspace):
    assert check(workspace, "size: InitVar[int]", "Pool(size=1)") == []


@pytest.mark.parametrize("how", ["ours", "plugin"])
@pytest.mark.parametrize(
    "use",
    [
        "def f(pool: Pool): pool.size = 1",
        "def f(pool: Pool): pool.size += 1",
        "class Mine(Pool):\n def _f(self): self.size = 1",
    ],
)
def test_an_assigned_property_needs_a_setter(workspace, how, use):
    assert check(workspace, GETTER, use, how) == ["broken: became read-only: Pool.size"]
    assert check(workspace, f"{GETTER}\n @size.setter\n def size(self, n): ...", use, how) == []
    assert check(workspace, GETTER.replace("@", "@cached_"), use, how) == []


def test_a_class_attribute_hides_the_bases_property(workspace):
    use = "class Mine(Pool):\n size = 0\n def f(self): self.size = 1"
    assert check(workspace, GETTER, use, "plugin") == []


def test_a_frozen_field_cannot_be_assigned(workspace):
    use = "def f(pool: Pool): pool.size = 1"
    found = check(workspace, "size: int", use, decorator="@dataclass(frozen=True)")
    assert found == ["broken: became read-only: Pool.size"]


@pytest.mark.parametrize(
    ("before", "after", "use"),
    [
        ("dict[str, Block]", "list[Block]", "pool.blocks.items()"),
        ("list[Block]", "dict[str, Block] | None", "pool.blocks.append(1)"),
        ("list[Block]", "dict[str, Block]", "[b.number for b in pool.blocks]"),
        ("list[Block]", "list[int]", "pool.blocks[0].number"),
    ],
)
def test_a_container_has_to_be_of_the_kind_that_is_used(workspace, before, after, use):
    use = f"def f(pool: Pool): {use}"
    assert check(workspace, f"blocks: {before}", use) == []
    assert check(workspace, f"blocks: {after}", use) == ["broken: type changed: Pool.blocks"]


def test_code_that_tests_the_kind_of_container_takes_either(workspace):
    use = "def f(pool: Pool):\n if isinstance(pool.blocks, dict): pool.blocks.items()"
    assert check(workspace, "blocks: list[Block]", use, "plugin") == []


def test_an_override_is_annotated_with_the_bases_kind_of_container(workspace):
    use = "class Mine(Pool):\n def hook(self, blocks: dict[str, int]): ..."
    base = "def hook(self, blocks: {}): ...".format
    assert check(workspace, base("dict[str, int] | None"), use) == []
    assert check(workspace, base("list[int]"), use) == ["broken: type changed: Pool.hook"]


ALIASED = "def acquire(self, blocks): ...\n touch = acquire"


def test_an_alias_is_called_as_its_method(workspace):
    assert check(workspace, ALIASED, "def f(pool: Pool): pool.touch([1])") == []
    found = check(workspace, ALIASED, "def f(pool: Pool): pool.touch()")
    assert found == ["broken: parameter required: Pool.acquire"]


@pytest.mark.parametrize(
    ("called", "expected"), [("touch", []), ("acquire", ["broken: hook gone: Pool.touch"])]
)
def test_an_alias_can_be_overridden_or_patched_until_the_engine_bypasses_it(
    workspace, called, expected
):
    member = f"{ALIASED}\ndef step(pool): pool.{called}([])"
    assert check(workspace, member, "class Mine(Pool):\n def touch(self, blocks): ...") == expected
    patch = "from ucm_adapt.compat.patch import patch\n@patch('motor.core:Pool.touch')\n"
    patches = {"pins": f"{patch}def pin(wrapped, blocks): ..."}
    report = workspace.ours(
        f"class Pool:\n {member}", patches=patches, table='modules.pins.pin = ">=1"'
    )
    assert finding_lines(report) == expected
