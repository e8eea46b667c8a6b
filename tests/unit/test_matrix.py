import pytest
from packaging.version import Version

from ucm_adapt.compat import matrix
from ucm_adapt.errors import CompatibilityError, MatrixError

TOML = """\
[toy]
tested = ["1.10.0", "1.9.2"]
[toy.modules.recovery]
always = ">=1.9"
old = ">=1.9,<1.10"
[toy.flags]
has_option = ">=1.10"
[toy.variants]
before = "<1.10"
after = ">=1.10"
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "matrix.toml").write_text(content, encoding="utf-8")
        return matrix.load(tmp_path / "matrix.toml")

    return load


@pytest.mark.parametrize("release", ["1.10.0", "1.10.0+cu130", "1.10.0rc1", "1.10.1.dev7+gabc"])
def test_only_the_release_segment_selects(load, release):
    toy = load(TOML)["toy"]
    assert matrix.selected(toy.modules["recovery"], Version(release)) == ["always"]
    assert matrix.selected(toy.variants, Version(release)) == ["after"]


def test_a_build_of_a_tested_release_is_tested_but_its_candidate_is_not(load):
    toy = load("\ufeff" + TOML)["toy"]
    assert toy.tested == (Version("1.9.2"), Version("1.10.0"))
    assert toy.is_tested(Version("1.10.0+cu130")) and not toy.is_tested(Version("1.10.0rc1"))
    assert toy.is_too_old(Version("1.8.9")) and not toy.is_too_old(Version("1.9.0"))


def test_a_release_that_is_only_checked_is_never_tested(load):
    toy = load(TOML.replace("tested", "checked"))["toy"]
    assert toy.static_only and toy.releases == (Version("1.9.2"), Version("1.10.0"))
    assert not toy.is_tested(Version("1.10.0")) and toy.is_too_old(Version("1.8.9"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no engine"),
        ("[toy", "matrix.toml: "),
        ('["a.b"]\ntested = ["1"]', "a.b: an engine's name must be"),
        ("toy = 1", "toy: expected a table"),
        (TOML.replace("tested", "tseted"), "unknown key 'tseted'"),
        (TOML.replace('"1.9.2"', "1.9"), "toy.tested: expected a list"),
        ("toy.checked = []", "toy.checked: expected a list"),
        ('toy = {tested = ["1"], checked = ["2"]}', "tested or checked, not both"),
        (TOML.replace("1.9.2", "soon"), "toy.tested: .*soon"),
        (TOML.replace('"<1.10"', '"1.10"'), "toy.variants.before: expected a range"),
        (TOML.replace('">=1.9"', '""'), "toy.modules.recovery.always: expected a range"),
    ],
)
def test_a_malformed_matrix_names_the_entry(load, content, message):
    with pytest.raises(MatrixError, match=message):
        load(content)


@pytest.mark.parametrize(("release", "holds"), [("1.9.2", False), ("1.10.0+cu130", True)])
def test_a_flag_is_true_within_its_range(load, monkeypatch, release, holds):
    engines, flag = load(TOML), matrix.flag
    monkeypatch.setattr(matrix, "_installed_flags", matrix._installed_flags.__wrapped__)
    monkeypatch.setattr(matrix, "load", lambda: engines)
    monkeypatch.setattr(matrix, "installed_release", lambda engine: Version(release))
    assert flag("toy", "has_option") is holds
    with pytest.raises(MatrixError, match=r"no flag 'has_optoin' in \[toy.flags\]"):
        flag("toy", "has_optoin")


def test_exactly_one_variant_has_to_be_selected(load, monkeypatch):
    def before(): ...
    def after(): ...

    engines = load(TOML)
    monkeypatch.setattr(matrix, "load", lambda: engines)
    monkeypatch.setattr(matrix, "installed_release", lambda engine: Version("1.9.2"))
    assert matrix.variant("toy", before, after) is before
    with pytest.raises(CompatibilityError, match="selects 0 of the variants after"):
        matrix.variant("toy", after)
