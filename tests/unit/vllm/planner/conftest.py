import pytest

from tests.unit.vllm.planner.engine import Engine, full


@pytest.fixture
def start(store):
    """Builds a planner for these cache groups, by default one of full attention."""
    engines = []

    def build(*groups, **options):
        engines.append(Engine(store, groups or [full()], **options))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()
