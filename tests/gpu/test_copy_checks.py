"""The checks that `ucm-adapt doctor` makes of each copy path, on a real device."""

import pytest

from ucm_adapt.tools.doctor.devices import copy_checks


@pytest.mark.parametrize("page_bytes", [8 << 10, 64 << 10])
def test_a_path_is_right_behind_compute_and_beside_a_graph_capture(accelerator, path, page_bytes):
    with copy_checks.open_path(
        copy_checks.new_kv(accelerator, page_bytes, 32 << 20), path
    ) as opened:
        opened.check_bytes()
        opened.check_behind_compute()
        if copy_checks.can_capture(accelerator):
            opened.check_beside_capture()
