"""The JSON Schema of a case, made from the types that load one."""

import json

import msgspec

from hybridcheck.schedule.case import FORMAT, Case
from hybridcheck.schedule.paths import PATHS
from hybridcheck_reference.config import CONFIGS
from hybridcheck_reference.families import FAMILIES


def case_schema() -> str:
    """It cannot say what depends on other parts of a case, such as that an id is used once. Loading checks that."""
    (_, *configs), parts = msgspec.json.schema_components([Case, *CONFIGS.values()])
    case = parts.pop("Case")
    case["properties"] |= {
        "format": {"const": FORMAT},
        "family": {"enum": [*FAMILIES]},
        "policy": {"enum": [*dict.fromkeys(policy for _, policy in CONFIGS), None]},
        "requires": {"type": "array", "items": {"enum": [*PATHS]}},
    }
    parts["Action"] |= {"minProperties": 1, "maxProperties": 1}
    parts["Verbatim"] |= {
        "oneOf": [{"required": [source]} for source in ("tokens", "output", "media", "stream")],
        "dependentRequired": {"media": ["length"], "stream": ["length"], "start": ["stream"], "plus": ["stream"]},
        "dependentSchemas": {"length": {"anyOf": [{"required": ["media"]}, {"required": ["stream"]}]}},
    }
    by_family = [
        {"if": _names(*key), "then": {"properties": {"config": config}}}
        for key, config in zip(CONFIGS, configs, strict=True)
    ]
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return (
        json.dumps(header | case | {"title": "hybridcheck case", "allOf": by_family, "$defs": parts}, indent=1) + "\n"
    )


def _names(family: str, policy: str) -> dict[str, object]:
    is_default = policy == FAMILIES[family].default_policy
    properties = {"family": {"const": family}, "policy": {"enum": [policy, None] if is_default else [policy]}}
    return {"properties": properties, "required": [] if is_default else ["policy"]}
