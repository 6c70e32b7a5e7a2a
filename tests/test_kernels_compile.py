"""Every kernel compiles for an H100 at real sizes. That needs no GPU, only a process without the interpreter."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import torch

import hybridcheck_kernels

MOST_SHARED_BYTES = 227 * 1024


def compile_all():
    """Calls the wrappers with each launch replaced by its compilation, specialised as the launch would be."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    from test_model_kernels import V4_KERNELS, Inputs
    from test_real_shapes import MODEL_SIZES, move_words

    target = GPUTarget("cuda", 90, 32)
    backend, compiled, reached = make_backend(target), [], set()

    def reach(function):
        reached.add(function.__name__)
        for name in function.fn.__code__.co_names:
            if isinstance(callee := function.fn.__globals__.get(name), JITFunction):
                reach(callee)

    def compile_launch(kernel, *arguments, grid, warmup, **keywords):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **keywords)
        options, *source = kernel._pack_args(backend, keywords, *bound)
        binary = triton.compile(ASTSource(kernel, *source), target, vars(options))
        inexact = [word for word in ("tf32", "atom.") if word in binary.asm["ptx"]]
        compiled.append((kernel.__name__, binary.metadata.shared, inexact))
        reach(kernel)

    JITFunction.run = compile_launch
    ops = hybridcheck_kernels.load_ops("triton")
    move_words(ops)
    for name, sizes in MODEL_SIZES:
        for dtype in (torch.bfloat16, torch.float64 if name in V4_KERNELS else torch.float32):
            getattr(ops, name)(**getattr(Inputs([(130, 2)], dtype), name)(*sizes))

    names = [module.name for module in pkgutil.iter_modules(hybridcheck_kernels.__path__)]
    members = [member for name in names for member in vars(import_module(f"hybridcheck_kernels.{name}")).values()]
    return compiled, sorted({member.__name__ for member in members if isinstance(member, JITFunction)} - reached)


def test_every_kernel_compiles_for_sm_90_within_its_shared_memory_and_without_tf32_or_atomics():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    compiled, uncovered = json.loads(child.stdout)
    assert uncovered == []
    assert [(name, size, inexact) for name, size, inexact in compiled if size > MOST_SHARED_BYTES or inexact] == []


if __name__ == "__main__":
    print(json.dumps(compile_all()))
