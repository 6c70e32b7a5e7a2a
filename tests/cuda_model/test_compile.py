"""The launches that are really made compile for an H100 or an H200. That needs no GPU."""

import pkgutil
from importlib import import_module, metadata

import pytest
import torch
from triton.runtime.jit import JITFunction

import hybridcheck_kernels
from cuda_model import launches
from hybridcheck.targets.bundled import Bundled
from support import ROOT, bundled_case, check
from test_model_kernels import V4_KERNELS, Inputs
from test_real_shapes import MODEL_SIZES, move_words

pytestmark = pytest.mark.cuda_model
MOST_SHARED_BYTES = 227 * 1024


@pytest.fixture(autouse=True)
def forget_other_tests_launches():
    launches.seen.clear()


def compile_within_shared_memory_and_without_tf32_or_atomics():
    """Returns the kernels."""
    binaries = list(launches.compile_seen())
    assert [kernel.__name__ for kernel, binary in binaries if binary.metadata.shared > MOST_SHARED_BYTES] == []
    for word in ("tf32", "atom."):
        assert [kernel.__name__ for kernel, binary in binaries if word in binary.asm["ptx"]] == []
    return {kernel for kernel, _ in binaries}


def with_callees(kernel):
    named = map(kernel.fn.__globals__.get, kernel.fn.__code__.co_names)
    return {kernel}.union(*(with_callees(callee) for callee in named if isinstance(callee, JITFunction)))


def test_the_compiler_is_the_pinned_one():
    assert f"triton=={metadata.version('triton')}" in (ROOT / "constraints.txt").read_text().splitlines()


def test_every_kernel_compiles_at_real_sizes():
    ops = launches.load_unpaired("triton")
    move_words(ops)
    for name, sizes in MODEL_SIZES:
        for dtype in (torch.bfloat16, torch.float64 if name in V4_KERNELS else torch.float32):
            getattr(ops, name)(**getattr(Inputs([(130, 2)], dtype), name)(*sizes))
    reached = set().union(*map(with_callees, compile_within_shared_memory_and_without_tf32_or_atomics()))
    names = [module.name for module in pkgutil.iter_modules(hybridcheck_kernels.__path__)]
    members = [member for name in names for member in vars(import_module(f"hybridcheck_kernels.{name}")).values()]
    assert {member for member in members if isinstance(member, JITFunction)} == reached


@pytest.mark.parametrize(
    ("name", "families_own"),
    [
        ("drafts", "linear_attention"),
        ("prefix_cache", "attention"),
        ("damaged_storage", "attention"),
        ("deepseek_v4/window", "deepseek_v4"),
    ],
)
def test_a_case_of_each_family_passes_and_its_launches_compile(name, families_own):
    for model, mode in (("witness", "normal"), ("witness", "pd"), ("real", "normal")):
        result = check(bundled_case(name), model, mode, Bundled("cuda"))
        assert (result.findings, result.doubts) == ([], [])
    modules = {kernel.fn.__module__ for kernel in compile_within_shared_memory_and_without_tf32_or_atomics()}
    assert f"hybridcheck_kernels.{families_own}_triton" in modules
