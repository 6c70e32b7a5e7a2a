"""Telling the statements that only log, which change nothing that a cache does."""

import ast
import builtins
import re
from collections.abc import Container

LOGGER = re.compile(r"(.*\.)?_*(log|logging|(\w+_)?logger)", re.IGNORECASE)
LEVEL = re.compile(r"(debug|info|warn|warning|error|exception|critical|log)(_once)?")
LOGGER_FACTORIES = {"getLogger", "get_logger", "init_logger"}
# Calls that may stand in a message, since by their names they only describe their arguments.
DESCRIBING = {
    *("abs", "all", "any", "bool", "float", "getattr", "hasattr", "hex", "id", "int", "isinstance", "len", "list"),
    *("max", "min", "repr", "round", "sorted", "str", "sum", "tuple", "type"),
    *("format", "format_exc", "get", "hexdigest", "isEnabledFor", "item", "items", "join", "keys", "monotonic"),
    *("numel", "perf_counter", "size", "time", "to_str", "tolist", "values"),
}


def callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def is_log_call(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("print") | ast.Attribute(ast.Name("warnings"), "warn"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(owner, method))):
            return bool(LEVEL.fullmatch(method) and LOGGER.fullmatch(ast.unparse(owner)))
    return False


def only_logs(node: ast.AST, bound: Container[str]) -> bool:
    """A message that calls anything else, or names something that is not `bound`, is code like any other."""
    match node:
        case ast.If(test, body, orelse):
            return _only_reads(test, bound) and all(only_logs(each, bound) for each in (*body, *orelse))
        case ast.Expr(ast.Call(function, arguments, keywords)) if is_log_call(node):
            return all(_only_reads(each, bound) for each in (function, *arguments, *keywords))
        case ast.Assign([ast.Name(name)], ast.Call(_, arguments) as call) if callee(call) in LOGGER_FACTORIES:
            return bool(LOGGER.fullmatch(name)) and all(_only_reads(each, bound) for each in (call.func, *arguments))
    return False


def _only_reads(expression: ast.AST, bound: Container[str]) -> bool:
    for node in ast.walk(expression):
        match node:
            case ast.Call() if callee(node) not in DESCRIBING:
                return False
            case ast.NamedExpr() | ast.Await() | ast.Yield() | ast.YieldFrom():
                return False
            case ast.Name(name, ast.Load()) if name not in bound and not hasattr(builtins, name):
                return False
    return True
