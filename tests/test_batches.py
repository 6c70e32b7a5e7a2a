"""Ragged prefill batches and padded decode batches, with the real models. On a GPU, the decodes run as CUDA graphs."""

import numpy as np
import pytest

from hybridcheck.targets.bundled import Bundled
from hybridcheck_engine import ragged_model
from hybridcheck_engine.ragged import StaticBatch
from support import DEVICE, KERNELS, check, make_case, make_mla_case, signatures, submit, wrap

ENGINE = Bundled(DEVICE)
# Three requests pad to four, and then the batch shrinks while the buffers stay.
STEPS = [
    submit(name, length, name, count, accept=[1, 0]) for name, length, count in (("a", 5, 9), ("b", 12, 4), ("c", 1, 7))
]
STEPS += [{"step": 3}, submit("d", 3, "d", 2), {"step": 1}, submit("e", 11, "e", 3)]


@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize("make", [make_case, make_mla_case])
def test_padded_batches_give_the_references_state(monkeypatch, make, mode):
    padded = []
    wrap(
        monkeypatch, StaticBatch, "run", lambda run, batch, fields: padded.append(0 in fields[5]) or run(batch, fields)
    )
    assert signatures(make(*STEPS, mtp_step=2, device_tokens=128), "real", mode, ENGINE) == []
    assert True in padded


def test_padding_that_points_at_a_live_slot_is_caught_on_a_cpu_too(monkeypatch):
    wrap(
        monkeypatch, ragged_model, "lay_out", lambda lay_out, works, sizes, spare, live: lay_out(works, sizes, 0, live)
    )
    assert "state.written.kv" in signatures(make_case(*STEPS, mtp_step=2), "real", target=ENGINE)


def test_a_static_buffer_that_keeps_its_old_tail_is_caught_on_a_cpu_too(monkeypatch):
    def run(original, batch, fields):
        num_tokens = fields[4][-1]
        fields[2] = np.append(fields[2][:num_tokens], batch._batch.new_slots[num_tokens:].cpu())
        return original(batch, fields)

    wrap(monkeypatch, StaticBatch, "run", run)
    assert signatures(make_case(*STEPS, mtp_step=2), "real", target=ENGINE)


@pytest.mark.parametrize("make", [make_case, make_mla_case])
def test_a_small_case_runs_end_to_end_on_the_triton_kernels(make):
    steps = [submit("a", 6, max_new_tokens=3, accept=[0]), "drain", submit("b", 7, max_new_tokens=1)]
    result = check(make(*steps, mtp_step=1), "real", target=Bundled(DEVICE, KERNELS))
    assert (result.findings, result.answers[1].hits.device) == ([], 4)
