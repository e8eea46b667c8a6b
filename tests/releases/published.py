"""The published releases, through the product's own fetch and cache."""

import functools
from dataclasses import replace

from ucm_adapt.check import subjects, targets
from ucm_adapt.check.checker import Checker
from ucm_adapt.compat import matrix

ENGINES = matrix.load()
RUN = {name: engine for name, engine in ENGINES.items() if not engine.static_only}


def fetched(engine, version):
    return targets.open_release(f"{engine}=={version}", ENGINES)


@functools.cache
def our_code(engine):
    return subjects.our_code(ENGINES[engine])


def checker(release, paths=None):
    """`paths` narrows the adapter to those files, which is quicker and can only find less."""
    subject = our_code(release.engine)
    if paths is not None:
        adapter, *modules = subject.parts
        kept = tuple(name for name in adapter.modules if subject.sources[name].path in paths)
        subject = replace(subject, parts=(replace(adapter, modules=kept), *modules))
    return Checker(ENGINES[release.engine], release, subject)
