"""Telling the statements that only log, which change nothing that a cache does."""

import ast
import logging
import re
from collections.abc import Iterable
from typing import Protocol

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
LOGGING_NAMES = {*DESCRIBING, *LOGGER_FACTORIES, *dir(logging), "stdout", "stderr"}
KEYWORDS = {"exc_info", "extra", "stack_info", "stacklevel", "scope", "category", "end", "file", "flush", "sep"}
TERMINAL = ("sys.stdout", "sys.stderr")


class Names(Protocol):
    def can_read(self, name: ast.Name) -> bool:
        """Whether it is bound there, and is not used up by being read."""

    def may_have(self, attribute: str) -> bool: ...


def callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def is_log_call(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Name("print"), _, keywords)):
            return all(each.arg != "file" or ast.unparse(each.value) in TERMINAL for each in keywords)
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("warnings"), "warn"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(owner, method))):
            return bool(LEVEL.fullmatch(method) and LOGGER.fullmatch(ast.unparse(owner)))
    return False


def only_logs(node: ast.AST, names: Names) -> bool:
    """A message that calls anything else, or names something that may not be there, is code like any other."""
    match node:
        case ast.If(test, body, orelse):
            return _only_reads([test], names) and all(only_logs(each, names) for each in (*body, *orelse))
        case ast.Expr(ast.Call(function, arguments, keywords)) if is_log_call(node):
            return _only_reads([getattr(function, "value", function), *arguments, *keywords], names)
        case ast.Assign([ast.Name(name)], ast.Call(function, arguments) as call) if callee(call) in LOGGER_FACTORIES:
            return bool(LOGGER.fullmatch(name)) and _only_reads([function, *arguments], names)
    return False


def may_raise(log: ast.AST) -> bool:
    """Whether it looks up a key, divides by a variable, or gives the logger a keyword that loggers do not take."""
    for node in ast.walk(log):
        match node:
            case ast.Subscript(ast.Attribute(attr="shape")) | ast.Subscript(slice=ast.Slice()):
                pass
            case ast.Subscript():
                return True
            case ast.BinOp(_, ast.Div() | ast.FloorDiv(), divisor) if not _is_literal(divisor):
                return True
            case ast.Expr(ast.Call(keywords=keywords)) if any(each.arg not in KEYWORDS for each in keywords):
                return True
    return False


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(each, ast.Name) for each in ast.walk(node))


def _only_reads(expressions: Iterable[ast.AST], names: Names) -> bool:
    for node in (node for expression in expressions for node in ast.walk(expression)):
        match node:
            case ast.Call() if callee(node) not in DESCRIBING:
                return False
            case ast.NamedExpr() | ast.Await() | ast.Yield() | ast.YieldFrom():
                return False
            case ast.Name(_, ast.Load()) if not names.can_read(node):
                return False
            case ast.Attribute(_, name) if name not in LOGGING_NAMES and not names.may_have(name):
                return False
    return True
