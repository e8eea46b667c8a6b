"""The manual's links lead somewhere, and the repository paths that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Text in backticks is taken for a repository path if it starts with one of these folders.
TOP_FOLDERS = ("benchmarks/", "docs/", "patches/", "store/", "tests/", "ucm_adapt/", ".ci/")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    """The page's text without its fenced code blocks, in which `#` starts no heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings: "3. Verify" becomes "3-verify"."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        text = re.sub(r"\]\(.*?\)", "", heading)
        anchor = first = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\((\S+?)\)", without_code) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if anchor and target.suffix == ".md" and target.exists():
        return anchor in anchors(target)
    return target.exists()


def repository_paths(page):
    """Glob patterns, in which a placeholder such as MODULE in `patches/MODULE.py` is a `*`."""
    for code in re.findall(r"`([^`]*)`", prose(page)):
        for word in code.split():
            if word.startswith(TOP_FOLDERS):
                path = word.partition(":")[0].rstrip("/")  # a test's name or a line may follow
                yield re.sub(r"[A-Z]{3,}", "*", path)


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@each_page
def test_every_repository_path_exists(page):
    assert [path for path in repository_paths(page) if not any(ROOT.glob(path))] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []
