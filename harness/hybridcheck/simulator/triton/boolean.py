"""A compiled kernel's `and` and `or` act on each lane. Python's cannot be overloaded, so they are rewritten."""

import ast
import inspect
from collections.abc import Callable
from textwrap import dedent
from types import CodeType, FunctionType
from typing import Any

from triton.runtime import interpreter

from hybridcheck.simulator.triton.values import BOOL, Value

COMBINE = "_hybridcheck_combine"  # `combine`, among a kernel's globals


class _Rewriter(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.Call:
        operands = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(each)) for each in node.values]
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return ast.copy_location(ast.Call(ast.Name(COMBINE, ast.Load()), [is_and, *operands], []), node)


def combine(is_and: bool, *operands: Callable[[], Any]) -> Any:
    block = None
    for operand in operands:
        if isinstance(value := operand(), Value) and value.shape:
            flags = value.to(BOOL)
            block = flags if block is None else block & flags if is_and else block | flags
        elif bool(value) != is_and:
            return value
    return value if block is None else block


def code_of(kernel: FunctionType) -> CodeType:
    lines, first_line = inspect.getsourcelines(kernel)
    module = ast.increment_lineno(ast.parse(dedent("".join(lines))), first_line - 1)
    if kernel.__closure__ or not any(isinstance(node, ast.BoolOp) for node in ast.walk(module)):
        return kernel.__code__
    # `check` plants its marks in whatever the interpreter compiles.
    compile_kernel = vars(interpreter).get("compile", compile)
    code = compile_kernel(ast.fix_missing_locations(_Rewriter().visit(module)), kernel.__code__.co_filename, "exec")
    return next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == kernel.__name__)
