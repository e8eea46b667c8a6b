"""The published releases, through the product's own fetch and cache."""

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


class _Narrowed(Checker):
    """Walks only the files in `paths`, which is quicker and can only find less."""

    paths: set

    def _walk(self, part):
        kept = tuple(m for m in part.modules if self._subject.sources[m].path in self.paths)
        return super()._walk(replace(part, modules=kept))


def checker(release, paths=None):
    kind = Checker if paths is None else _Narrowed
    made = kind(ENGINES[release.engine], release, our_code(release.engine))
    made.paths = paths
    return made
