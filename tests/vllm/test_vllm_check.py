"""`check` and `driver`, in a checkout of vLLM."""

from pathlib import Path

import pytest
from vllm_cases import MARKS, PYTHON

from engines import checkout_of, rewrite
from hybridcheck.schedule.connectors import connectors_in
from support import ROOT, read_report

pytestmark = MARKS
ONE_CASE = ["--case", ROOT / "cases/linear_full/any_policy.yaml", "--mode", "normal"]


@pytest.fixture
def package(tmp_path):
    return checkout_of("vllm", PYTHON, tmp_path)


@pytest.fixture
def check(cli):
    return lambda *options: cli("check", "--base", "main", "--python", PYTHON, "--json", "r.json", *options)


def test_a_probe_that_no_longer_fits_is_named_and_is_mended_in_the_same_commit(cli, check, package):
    """The parameter is put in a list, which no rename could say."""
    scheduler = package / "v1/core/sched/scheduler.py"
    head = "    def _update_waiting_for_remote_kv(self, request: Request) -> None:\n"
    rewrite(scheduler, head, "    def _update_waiting_for_remote_kv(self, arrived):\n        [request] = arrived\n")
    rewrite(scheduler, "self._update_waiting_for_remote_kv(request)", "self._update_waiting_for_remote_kv([request])")
    status, output = check(*ONE_CASE)
    assert (status, "INCONCLUSIVE: the probe `steps` does not fit" in output) == (3, True), output
    assert "driver copy" in output and "--min-changed" not in output
    assert read_report()["examined"]["tokens"] > 0

    assert cli("driver", "copy")[0] == 0
    probe = Path("tests/hybridcheck_driver/probes/steps.py")
    rewrite(
        probe,
        "_on_arrival(self, request: Any) -> Wrapper:\n",
        "_on_arrival(self, arrived):\n        [request] = arrived\n",
    )
    status, output = check(*ONE_CASE[:2])
    assert status == 0, output


@pytest.mark.soak
def test_there_is_no_search_for_a_change_that_no_run_can_load(check, package, monkeypatch):
    monkeypatch.setattr("hybridcheck.cli.judging.bundled_for", lambda *_: [ONE_CASE[1]])
    (package / "v1/core/copy.cu").write_text("int copy;\n")
    status, output = check("--mode", "normal")
    assert (status, "There was no search" in output, read_report()["stats"]["schedules"]) == (3, True, 1), output


@pytest.mark.soak
def test_driver_test_passes_and_notices_a_probe_that_has_gone_blind(cli, package):
    status, output = cli("driver", "test", "--python", PYTHON)
    assert (status, "FAIL" in output) == (0, False), output
    cli("driver", "copy")
    rewrite(Path("tests/hybridcheck_driver/probes/audit.py"), "audit.pools.append(", "(")
    status, output = cli("driver", "test", "--python", PYTHON)
    assert (status, "FAIL a planted fault, leaked slot, is not caught" in output) == (3, True), output


@pytest.mark.soak
def test_a_change_cannot_drop_a_probe_from_its_own_test(cli, check, package):
    cli("driver", "copy")
    rewrite(Path("tests/hybridcheck_driver/__init__.py"), '"keys", ', "")
    status, output = check(*ONE_CASE)
    assert (status, "keys" in output) == (3, True), output


@pytest.mark.soak
@pytest.mark.parametrize(
    ("file", "before", "after"),
    [
        ("v1/core/block_pool.py", "block.ref_cnt += 1", "block.ref_cnt += 2"),
        ("v1/worker/gpu/model_states/mamba_hybrid.py", "num_computed_tokens - 1)", "num_computed_tokens)"),
        (
            "v1/kv_offload/cpu/worker.py",
            "end_idx] = data_ref.page_size_bytes",
            "end_idx] = data_ref.page_size_bytes - 1",
        ),
        ("v1/kv_offload/cpu/engines/torch.py", "return self._end.query()", "return True"),
        ("v1/kv_offload/cpu/engines/torch.py", "self._stream.wait_stream(torch.accelerator.current_stream())", "pass"),
    ],
)
def test_check_finds_a_mistake_and_names_its_file(check, package, file, before, after):
    rewrite(package / file, before, after)
    status, output = check()
    assert (status, file in output) == (1, True), output


def test_a_line_behind_an_option_that_no_schedule_sets_is_searched_with_that_option(check, package, monkeypatch):
    monkeypatch.setattr("hybridcheck.cli.judging.bundled_for", lambda *_: [ONE_CASE[1]])
    line = "        watermark_blocks = 0\n"
    mutation = "        if self.watermark_blocks:\n            1 // 0\n"
    rewrite(package / "v1/core/kv_cache_manager.py", line, line + mutation)
    status, output = check("--mode", "normal", "--family", "full", "--schedules", 4)
    assert (status, "engine_options: {watermark: 0.25}" in output) == (1, True), output


def test_a_change_to_one_of_its_own_connectors_is_searched_through_that_connector(check, package, monkeypatch):
    monkeypatch.setattr("hybridcheck.cli.judging.bundled_for", lambda *_: [ONE_CASE[1]])
    rewrite(package / "v1/simple_kv_offload/manager.py", "if request.skip_reading_external_kv:", "if 1 // 0:")
    status, output = check("--mode", "normal", "--family", "full", "--schedules", 2)
    assert (status, "also searched through it" in output, "ZeroDivisionError" in output) == (1, True, True), output


def test_each_of_its_own_connectors_is_known_by_its_files():
    home = Path(PYTHON).parents[1]
    paths = [str(path) for path in home.glob("lib/*/site-packages/vllm/**/*.py")]
    assert [each.name for each in connectors_in(paths)] == ["SimpleCPUOffloadConnector", "MooncakeStoreConnector"]
    assert not connectors_in([path for path in paths if "/v1/core/" in path or "/mooncake/" in path])


@pytest.mark.soak
def test_code_that_only_defines_the_options_has_not_run_because_we_read_them(check, package, monkeypatch):
    monkeypatch.setattr("hybridcheck.cli.judging.bundled_for", lambda *_: [ONE_CASE[1]])
    line = "    cls_docs = get_attr_docs(cls) if NEEDS_HELP else {}\n"
    rewrite(package / "engine/arg_utils.py", line, f"{line}    if cls.__name__:\n        cls_docs = dict(cls_docs)\n")
    check("--mode", "normal", "--family", "full", "--schedules", 1)
    assert [read_report()["changed_lines"][key] for key in ("ran", "total")] == [0, 2]
