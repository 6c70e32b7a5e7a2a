"""`--model real` without LightLLM: the checkpoint, the launcher and the judge, around a toy server."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from hybridcheck.servers.real.checkpoint import word_of, write_checkpoint
from hybridcheck.simulator.processes import convolution
from hybridcheck.simulator.processes.loopback import on_loopback
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.qwen import Qwen
from hybridcheck_reference.weights.qwen import qwen_shape
from support import read_report

CASE = "format: 1\nfamily: linear_full\nsteps:\n  - submit: {id: a, prompt: [[A, 21]], max_new_tokens: 3}\n"
LOGITS = "[-1, 0]\n"


@pytest.fixture
def verify(cli, tmp_path):
    def run(*options, old="", new=""):
        (server := tmp_path / "toy/lightllm/server").mkdir(parents=True)
        for package in (server, server.parent):
            (package / "__init__.py").touch()
        source = Path(__file__).with_name("toy_server.py").read_text()
        assert old in source
        (server / "api_server.py").write_text(source.replace(old, new))
        Path("case.yaml").write_text(CASE)
        return cli("verify", "case.yaml", "--target", "lightllm:toy", "--model", "real", "--json", "r.json", *options)

    return run


@pytest.mark.parametrize("is_nested", [False, True])
def test_transformers_loads_the_checkpoint_and_agrees_with_the_reference(tmp_path, is_nested):
    from transformers import AutoTokenizer, Qwen3_5ForCausalLM

    config, prompt = LinearFullConfig(), np.arange(0, 4000, 57)
    write_checkpoint(folder := tmp_path / "model", qwen_shape(config), is_nested)
    tokens = AutoTokenizer.from_pretrained(folder).encode("".join(map(word_of, prompt)), add_special_tokens=False)
    assert tokens == prompt.tolist()
    with torch.inference_mode():
        upstream = Qwen3_5ForCausalLM.from_pretrained(folder)(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    reference = Qwen(config)
    assert np.abs(reference.logits(reference.run(prompt).final)[:, 0] - upstream).max() < 2e-4


def test_a_sound_server_passes_on_loopback_and_leaves_nothing_behind(verify):
    status, output = verify()
    assert (status, read_report()["examined"]["tokens"]) == (0, 3), output
    notes = json.loads(Path("toy/lightllm/server/notes.json").read_text())
    assert notes["metrics"] == "127.0.0.1"
    assert not Path("/dev/shm", notes["memory"]).exists()
    command = Path(f"/proc/{notes['model']}/cmdline")
    assert not (command.exists() and command.read_bytes())


@pytest.mark.parametrize(
    ("new", "signature"),
    [
        ("[-1, 0] * 1.1\n", "state.logprob"),
        ("[-1, 0] * (1 // 0)\n", "crash.ZeroDivisionError.api_server.py:serve_model"),
        ("[-2, 0]\n", "token.reference"),
    ],
)
def test_a_mistake_in_any_of_its_processes_is_a_finding(verify, new, signature):
    status, output = verify(old=LOGITS, new=new)
    assert (status, read_report()["signatures"]) == (1, [signature]), output


def test_what_the_simulator_lacks_is_not_the_engines_fault(verify):
    status, output = verify(old="import json\n", new="import flashinfer\nimport json\n\nflashinfer.plan().run()\n")
    assert (status, "it needs more than the simulator gives" in output) == (3, True), output


def test_cuda_is_refused_without_a_gpu(verify, monkeypatch):
    monkeypatch.setattr("hybridcheck.commands.opening.visible_gpus", list)
    status, output = verify("--device", "cuda")
    assert (status, "needs a GPU" in output) == (2, True), output


def test_only_loopback_is_an_address():
    assert [*map(on_loopback, ["0.0.0.0", "::", "127.0.0.2"])] == ["127.0.0.1", "::1", "127.0.0.2"]
    for host in ("192.0.2.1", "example.invalid"):
        with pytest.raises(PermissionError):
            on_loopback(host)


def test_the_convolution_gives_the_same_in_a_prefill_and_token_by_token():
    inputs, weight = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0))
    weight, states, slot = weight[:, :4], torch.ones(2, 5, 3), torch.tensor([1])
    expected = torch.nn.functional.silu(torch.conv1d(inputs, weight[:, None], padding=3, groups=5)[:, :9])
    first, edges = inputs[:, :6].clone(), torch.tensor([0, 6])
    convolution.causal_conv1d_fwd(first, weight, None, states, edges, slot, torch.tensor([False]), True, -1)
    rest = [inputs[None, :, index : index + 1].clone() for index in range(6, 9)]
    for column in rest:
        convolution.causal_conv1d_update(column, states, weight, None, True, None, slot, -1)
    torch.testing.assert_close(torch.cat([first, *(column[0] for column in rest)], 1), expected)
    assert states[0].eq(1).all()


def test_the_gpu_workflow_checks_on_cuda_and_runs_no_forks_code(cli):
    assert cli("init", "--gpu")[0] == 2
    Path("lightllm/server").mkdir(parents=True)
    status, output = cli("init", "--gpu", "--source", "git+https://example.org/hybridcheck")
    [path] = Path(".github").rglob("*.*")
    job = yaml.safe_load(path.read_text())["jobs"]["verify"]
    assert (status, job["runs-on"]) == (0, ["self-hosted", "h200"]), output
    assert job["if"] == "github.event.pull_request.head.repo.full_name == github.repository"
    _, install, _, check, _ = job["steps"]
    assert "hybridcheck[lightllm]" in install["run"] and "--device cuda)" in check["run"]
    assert "already there" in cli("init", "--gpu")[1]


def test_a_launcher_that_gives_up_is_not_waited_for(verify):
    lingering = "    multiprocessing.Process(target=__import__('signal').pause).start()\n    raise SystemExit(1)\n"
    status, output = verify(old="    own, other", new=f"{lingering}    own, other")
    assert (status, "its server did not start" in output) == (3, True), output


def test_a_refused_flag_is_no_finding(verify):
    status, output = verify(old="    own, other", new="    assert False, '--disable_cudagraph is gone'\n    own, other")
    assert (status, "--disable_cudagraph is gone" in output) == (3, True), output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--model", "nowhere"), "has no config.json"),
        (("--model", "."), "only an engine's server can load a checkpoint"),
        (("--model", "real", "--target", "vllm"), "need a GPU"),
    ],
)
def test_a_model_that_cannot_run_is_refused(cli, arguments, message):
    Path("config.json").write_text("{}")
    status, output = cli("verify", *arguments)
    assert (status, message in output) == (2, True), output
