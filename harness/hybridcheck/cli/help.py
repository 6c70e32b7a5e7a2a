"""How `--help` looks: the commands grouped by task, and no type beside a flag."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

CHECK, EXPLAIN, SET_UP, OTHER = "Check a change", "Find and explain bugs", "Set up", "Other tools"


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))


def _without_flag_types(parameters: list[Any]) -> list[Any]:
    """Typer shows `<bool>` beside a flag, even its own `--help`, as if the flag took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
