import pytest

from tests.gpu import stand_in


@pytest.fixture
def new_buffer(request):
    """Makes zeroed GPU memory: `address`, `stream`, `compute(bytes)` and `read()`."""
    if request.config.getoption("--gpu"):
        from tests.gpu.real import TensorBuffer

        yield TensorBuffer
    else:
        stand_in.driver().StandInReset(13000)
        yield stand_in.StandInBuffer
        assert stand_in.driver().StandInViolation() == b""
