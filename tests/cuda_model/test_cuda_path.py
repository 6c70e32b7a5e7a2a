"""`--device cuda` under the model of CUDA, and that the model refuses what it claims to."""

import gc

import numpy as np
import pytest
import torch

from cuda_model import streams
from cuda_model.memory import CudaError
from hybridcheck import Bench
from hybridcheck.schedule.features import FEATURES, features_of
from hybridcheck.schedule.files import format_case, load_cases
from hybridcheck.targets.bundled import Bundled
from hybridcheck_engine import ragged_model
from hybridcheck_kernels import attention, load_ops
from support import HOST, ROOT, check, make_case, make_mla_case, read_report, submit, wrap

pytestmark = pytest.mark.cuda_model


def test_verify_passes_every_case_and_golden(cli):
    status, output = cli("verify", "--device", "cuda", "--model", "witness", "--json", "r.json")
    on_one_gpu = [file for file in load_cases([ROOT / "cases"]) if features_of(file.case) <= FEATURES]
    assert (status, read_report()["stats"]["schedules"]) == (0, len(on_one_gpu)), output


@pytest.mark.parametrize(
    "make", [lambda *steps: make_case(*steps, **HOST), make_mla_case], ids=["cpu cache", "hicache"]
)
def test_compare_captures_on_both_sides_and_reads_a_host_page_only_once_it_is_written(cli, tmp_path, make):
    (tmp_path / "case.yaml").write_text(
        format_case(make(submit("a", 21), "drain", {"evict": "device"}, submit("b", 21)))
    )
    streams.counts.clear()
    status, output = cli("compare", "bundled", "bundled", "case.yaml", "--device", "cuda", "--json", "r.json")
    assert (status, read_report()["paths"]["host restore"] > 0) == (0, True), output
    assert streams.counts["replays"] > streams.counts["captures"] >= 2


def test_a_benchs_replay_line_keeps_its_device_and_known_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "known.yaml").write_text("format: 1\nknown: []\n")
    (tmp_path / "case.yaml").write_text(format_case(make_case(submit("a", 9, expect={"device": 4}))))
    with (
        Bench(device="cuda", known="known.yaml") as bench,
        pytest.raises(AssertionError, match=r"Replay: .* --known known.yaml --device cuda"),
    ):
        bench.verify("case.yaml")


def test_a_graph_that_is_garbage_is_not_collected_during_a_capture(monkeypatch):
    def litter(original, *arguments):
        if streams.thread.capture:
            cycle = [torch.cuda.CUDAGraph()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        return original(*arguments)

    wrap(monkeypatch, ragged_model, "_logits", litter)
    streams.counts.clear()
    assert check(make_case(submit("a", 5)), "real", target=Bundled("cuda")).findings == []
    assert (streams.counts["captures"] > 0, gc.isenabled()) == (True, True)


def test_a_runs_graphs_go_with_it():
    gc.collect(), gc.disable(), streams.counts.clear()
    try:
        assert check(make_case(submit("a", 5)), "real", target=Bundled("cuda")).findings == []
        assert (streams.counts["captures"] > 0, len(streams.live_graphs)) == (True, 0)
    finally:
        gc.enable()


def test_the_attention_twin_takes_rows_that_are_not_aligned():
    query, keys, values = (torch.randn(3, 2, 11).cuda()[..., 3:] for _ in range(3))
    on_cpu = attention._attend(query.cpu(), keys.cpu(), values.cpu(), 0.5)
    assert torch.equal(attention._attend(query, keys, values, 0.5).cpu(), on_cpu)


def on_device(*shape):
    return torch.zeros(*shape, dtype=torch.int32, device="cuda")


def pack(page):
    load_ops("triton").pack_page(on_device(1, 4, 8), torch.tensor([1, 2], device="cuda"), page)
    return page


def in_a_capture(action):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        action()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: on_device(2) + torch.zeros(2), "two devices"),
        (lambda: on_device(2).numpy(), "NumPy"),
        (lambda: torch.zeros(2)[on_device(1)], "indexed by a device tensor"),
        (lambda: on_device(2).__setitem__([0], np.zeros(1, np.int32)), "from another device"),
        (lambda: pack(torch.zeros(2, 1, 8, dtype=torch.int32)), "pageable"),
        (lambda: pack(torch.zeros(2, 1, 8, dtype=torch.int32, pin_memory=True)).sum(), "has been waited for"),
        (lambda: in_a_capture(on_device(1).tolist), "during a capture"),
        (lambda: in_a_capture(torch.cuda.CUDAGraph), "destroyed"),
    ],
)
def test_the_model_refuses_what_cuda_would(mistake, words):
    with pytest.raises(CudaError, match=words):
        mistake()
