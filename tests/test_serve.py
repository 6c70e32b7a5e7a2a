"""`serve`'s refusals, and the name by which a server says that its model is the witness."""

import socket

import numpy as np
import pytest

from hybridcheck.servers.witness import served_name, served_witness
from hybridcheck.targets.spec import parse_target, recognise
from hybridcheck_reference.config import MambaConfig, WindowConfig
from hybridcheck_reference.models import reference_model


@pytest.mark.parametrize("config", [WindowConfig(sliding_window=5), MambaConfig(mamba_ssm_dtype="bfloat16")])
def test_a_served_name_gives_back_the_model_and_not_the_default_one(config):
    models = (
        served_witness(served_name(config)),
        *(reference_model(each, "witness") for each in (config, type(config)())),
    )
    named, expected, default = (model.generate(np.arange(20), 4) for model in models)
    assert named == expected != default
    assert served_witness("Qwen/Qwen3.5-27B") is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bundled"], "has no HTTP server of its own"),
        (["sglang:scheduler", "--family", "ful"], "did you mean `full`"),
        (["sglang:scheduler", "--set", "page_sise=4"], "page_sise"),
        (["sglang:scheduler", "--set", "mtp_step=1"], "drop mtp_step"),
    ],
)
def test_what_cannot_be_served_is_refused(cli, arguments, cause):
    status, output = cli("serve", *arguments)
    assert status == 2 and cause in output


def test_a_port_in_use_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, output = cli("serve", "sglang:scheduler", "--port", taken.getsockname()[1])
    assert status == 2 and "choose another" in output


@pytest.mark.parametrize(("folder", "first"), [("python/sglang/srt", "python/sglang"), ("sglang/srt", "sglang/srt")])
def test_a_checkout_and_an_unpacked_wheel_are_both_recognised(tmp_path, folder, first):
    (tmp_path / folder).mkdir(parents=True)
    spec = recognise(tmp_path)
    assert spec == parse_target(f"sglang:{tmp_path}") and spec.checkout == tmp_path
    assert all(entry.startswith(first) for entry in spec.kind.cache)
    assert parse_target("sglang:scheduler").checkout is None and parse_target("sglang:scheduler:x").argument == "x"
