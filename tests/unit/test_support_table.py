"""The matrix is the one source of versions."""

import re
from pathlib import Path

from ucm_adapt.compat import matrix

ROOT = Path(__file__).parents[2]
ENGINES = matrix.load(ROOT / "compat_matrix.toml").values()


def support_table(engine):
    rows = [[engine.name, "Status", *engine.modules], ["---"] * (2 + len(engine.modules))]
    status = "static check only" if engine.static_only else "tested"
    for release in engine.releases:
        counts = [len(matrix.selected(ranges, release)) for ranges in engine.modules.values()]
        cells = [f"{n} patch{'es' * (n > 1)}" if n else "not needed" for n in counts]
        rows.append([str(release), status, *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_manuals_table_is_the_matrix():
    manual = (ROOT / "docs" / "compatibility.md").read_text()
    for engine in ENGINES:
        assert f"\n\n{support_table(engine)}\n" in manual, f"expected:\n{support_table(engine)}"


def test_the_readme_names_the_oldest_and_newest_release():
    for engine in (engine for engine in ENGINES if engine.tested):
        oldest, newest = (f"{v.major}.{v.minor}" for v in (engine.tested[0], engine.tested[-1]))
        assert f"{oldest} to {newest}" in (ROOT / "README.md").read_text()


def test_no_python_source_names_a_release():
    minors = {f"{v.major}.{v.minor}" for engine in ENGINES for v in engine.releases}
    # With one digit after the point it could as well be a number, unless a third part follows.
    names = [re.escape(minor) + (r"\.\d+" if minor[-2] == "." else "") for minor in minors]
    release = re.compile(rf"(?<![\d.])({'|'.join(names)})(?!\d)")
    sources = [ROOT / "noxfile.py"]
    sources += [
        p for part in ("ucm_adapt", "patches", "tests") for p in (ROOT / part).rglob("*.py")
    ]
    assert [path for path in sources if release.search(path.read_text())] == []


def test_patches_has_one_file_for_each_module():
    modules = {name for engine in ENGINES for name in engine.modules}
    files = {path.stem for path in (ROOT / "patches").rglob("*.py")}
    assert files == modules | {"__init__"}


def test_the_derived_settings_of_every_tested_vllm_release_have_been_read():
    """Extending this flag after a release would change namespaces that users already have."""
    vllm = matrix.load(ROOT / "compat_matrix.toml")["vllm"]
    assert all(vllm.flag_values(each)["derived_settings_are_known"] for each in vllm.tested)
