"""Fetches published releases through the product's own cache, and builds checkers for them."""

import functools
from dataclasses import replace

from ucm_adapt.check import projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.source import targets
from ucm_adapt.compat import matrix

ENGINES = matrix.load()
RUN = {name: engine for name, engine in ENGINES.items() if not engine.static_only}


def fetched(engine, version):
    return targets.open_release(f"{engine}=={version}", ENGINES)


@functools.cache
def our_code(engine):
    return projects.our_code(ENGINES[engine])


class _PartialChecker(Checker):
    """Walks only our files in `paths`. That is faster, and cannot add a finding."""

    paths: set

    def _walk(self, component):
        kept = tuple(m for m in component.modules if self._project.sources[m].path in self.paths)
        return super()._walk(replace(component, modules=kept))


def checker(release, paths=None):
    kind = Checker if paths is None else _PartialChecker
    made = kind(ENGINES[release.engine], release, our_code(release.engine))
    made.paths = paths
    return made
