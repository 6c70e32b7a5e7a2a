"""Triton's kernels on a CPU: as a twin in NumPy, with all programs of a grid at once, or in Triton's interpreter."""

import os
from collections.abc import Mapping

from hybridcheck.simulator.triton.bounds import check_kernel_bounds
from hybridcheck.simulator.triton.twins import Twin, use_twins


def install(twins: Mapping[str, Twin] | None = None) -> None:
    """Must come before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from hybridcheck.simulator.triton import grid

    check_kernel_bounds()
    grid.install()
    if twins:
        use_twins(twins)
