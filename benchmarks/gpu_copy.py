"""Times each copy path on a real GPU, beside torch's pinned copy of the same bytes.

A block has a page in each of 64 layers. Blocks move between scattered slots and the memory tier,
so no disk is involved.
"""

import argparse
import sys

import torch

from ucm_adapt.devices import copy_paths
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.tools.doctor.devices import copy_checks

TOTAL_BYTES = 1 << 30
# The page sizes of a 70B model at a tensor-parallel size of 8, and of an 8B model on one GPU.
PAGE_BYTES = (8 << 10, 64 << 10)
# The share of the speed of torch's pinned copy that `cuda_copy: auto` has to reach.
TARGET = 0.9
# Rows are printed as they are measured, in case the driver hangs. This also runs offline, from a
# build without its dependencies, so it does not use `ucm_adapt.tables`.
ROW = "{:>6}  {:<14}{:>6}{:>7}{:>6}{:>7}  {}"


def measure(device: torch.device, page_bytes: int) -> bool:
    """Returns whether every path works and, on an accelerator, whether `auto` meets the target."""
    kv, page = copy_checks.new_kv(device, page_bytes, TOTAL_BYTES), f"{page_bytes >> 10} KiB"
    baseline = copy_checks.pinned_bandwidth(kv)
    print(
        ROW.format(
            page, "torch, pinned", f"{baseline.save:.1f}", "", f"{baseline.load:.1f}", "", ""
        )
    )
    passed = True
    for path in copy_paths(device):
        try:
            with copy_checks.open_path(kv, path) as opened:
                speed, note = opened.bandwidth(), str(opened.device)
        except (UnsupportedError, copy_checks.CopyError) as error:
            passed = False
            print(f"{page:>6}  {path:<14}{error}")
            continue
        save, load = speed.save / baseline.save, speed.load / baseline.load
        if path == "auto" and device.type != "cpu":
            passed &= min(save, load) >= TARGET
            note += f"; {'meets' if min(save, load) >= TARGET else 'MISSES'} the target of {TARGET}"
        cells = f"{speed.save:.1f}", f"{save:.2f}x", f"{speed.load:.1f}", f"{load:.2f}x"
        print(ROW.format(page, path, *cells, note), flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on torch's CPU device")
    if parser.parse_args().cpu:
        device, name = torch.device("cpu"), "The CPU"
    elif torch.accelerator.is_available():
        device = torch.device(torch.accelerator.current_accelerator().type, 0)
        name = torch.get_device_module(device).get_device_name(device)
    else:
        parser.error("torch finds no accelerator")
    print(f"{name}, in GB/s and as a share of torch's pinned copy")
    print(ROW.format("page", "path", "save", "", "load", "", ""))
    passed = [measure(device, page_bytes) for page_bytes in PAGE_BYTES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
