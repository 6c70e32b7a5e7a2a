"""The JSON Schema of a case, made from the types that load one."""

import json

import msgspec

from hybridcheck.checks.paths import PATHS
from hybridcheck.schedule.case import FORMAT, Case
from hybridcheck_reference.config import FAMILIES


def case_schema() -> str:
    """It cannot say what depends on other parts of a case, such as that an id is used once. Loading checks that."""
    (_, *configs), parts = msgspec.json.schema_components([Case, *FAMILIES.values()])
    case = parts.pop("Case")
    case["properties"] |= {
        "format": {"const": FORMAT},
        "family": {"enum": [*FAMILIES]},
        "requires": {"type": "array", "items": {"enum": [*PATHS]}},
    }
    for name in ("Action", "Verbatim"):
        parts[name] |= {"minProperties": 1, "maxProperties": 1}
    by_family = [
        {"if": {"properties": {"family": {"const": family}}}, "then": {"properties": {"config": config}}}
        for family, config in zip(FAMILIES, configs, strict=True)
    ]
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return (
        json.dumps(header | case | {"title": "hybridcheck case", "allOf": by_family, "$defs": parts}, indent=1) + "\n"
    )
