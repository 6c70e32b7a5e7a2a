import pytest
import torch
import triton
import triton.language as tl

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.triton.bounds import check_kernel_bounds
from hybridcheck_kernels import load_ops
from support import KERNELS

pytestmark = pytest.mark.skipif(KERNELS != "interpreted", reason="bounds are checked in the interpreter only")


@pytest.fixture
def ops(monkeypatch):
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    for owner, name in [
        (GridExecutor, "__call__"),
        (InterpreterBuilder, "create_int_to_ptr"),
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


def test_an_address_that_a_kernel_reads_from_a_table_is_not_held_to_its_arguments(ops):
    @triton.jit
    def fill_through(p_table):
        tl.store(tl.load(p_table).to(tl.pointer_type(tl.int32)), 7)

    elsewhere = torch.zeros(1).int()
    fill_through[(1,)](torch.tensor([elsewhere.data_ptr()]))
    assert elsewhere.item() == 7
