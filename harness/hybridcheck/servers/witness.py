"""A server whose model is the witness says so in the model's name, with the config that its tokens follow from."""

import json
from urllib.parse import parse_qsl, urlencode

import msgspec

from hybridcheck_reference.config import Config, config_class
from hybridcheck_reference.model import Model
from hybridcheck_reference.models import reference_model

PREFIX = "hybridcheck-witness?"


def served_name(config: Config) -> str:
    defaults = msgspec.to_builtins(type(config)())
    keys = {key: json.dumps(value) for key, value in msgspec.to_builtins(config).items() if value != defaults[key]}
    return PREFIX + urlencode({"family": config.family.name, "policy": config.policy, **keys})


def served_witness(name: str) -> Model | None:
    """Raises a KeyError or a ValueError if the name is only like one of ours."""
    if not name.startswith(PREFIX):
        return None
    keys = dict(parse_qsl(name.removeprefix(PREFIX)))
    kind = config_class(keys.pop("family"), keys.pop("policy"))
    return reference_model(msgspec.convert({key: json.loads(text) for key, text in keys.items()}, kind), "witness")
