import pytest
import torch
from hybridcheck.simulator.kernel_bounds import check_kernel_bounds

from hybridcheck.core.errors import TargetFault
from hybridcheck_kernels import load_ops
from support import KERNELS

pytestmark = pytest.mark.skipif(KERNELS != "interpreted", reason="bounds are checked in the interpreter only")


@pytest.fixture
def ops(monkeypatch):
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    for owner, name in [
        (GridExecutor, "__call__"),
        *((InterpreterBuilder, f"create_masked_{x}") for x in ("load", "store")),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    check_kernel_bounds()
    return load_ops(KERNELS)


@pytest.mark.parametrize(("name", "verb"), [("pack_page", "reads"), ("unpack_page", "writes")])
def test_one_row_past_a_view_is_caught_although_the_memory_is_there(ops, name, verb):
    live, page = torch.zeros(1, 9, 4).int()[:, :8], torch.ones(1, 1, 4).int()
    getattr(ops, name)(live, torch.tensor([7]), page)
    with pytest.raises(TargetFault, match=f"copy_rows {verb} byte 140 of its argument p_live, which has 128 bytes"):
        getattr(ops, name)(live, torch.tensor([8]), page)
