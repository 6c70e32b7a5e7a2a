"""The rules and the engine, each on its own, against what LightLLM 87881ae7's own code was seen to do."""

import json
from collections import Counter

import pytest

from hybridcheck.checks.oracle import Oracle
from hybridcheck.schedule.case import Action
from hybridcheck.schedule.files import load_cases
from hybridcheck_reference.events import Hits, Ran
from hybridcheck_reference.rules.lightllm.cache import LightLLMRules
from hybridcheck_reference.rules.prompts import Prompts
from support import ROOT, check, events_of, make_case, play

OBSERVED = json.loads((ROOT / "tests/observed/lightllm_hits.json").read_text())
CASES = [file.case for file in load_cases([ROOT / "tests/observed/lightllm_cases.jsonl"])]
OUR_NAMES = {
    "hash_page_size": "linear_att_hash_page_size",
    "page_block_num": "linear_att_page_block_num",
    "gpu_kv_tokens": "device_tokens",
    "small_page_slots": "linear_att_cache_size",
    "cpu_pages": "host_pages",
}


def observed_case(config_name, steps):
    config = OBSERVED["base_config"] | OBSERVED["configs"][config_name]
    return make_case(*steps, **{OUR_NAMES.get(key, key): value for key, value in config.items()})


def request(name, prompt):
    return {"submit": {"id": name, "prompt": prompt, "max_new_tokens": 16}}


def row_case(row):
    steps = []
    for index, earlier in enumerate(row["history"]):
        steps.append({"evict": "device"} if "flush_gpu" in earlier else request(f"h{index}", earlier["prompt"]))
        if "abort_at_kv_len" in earlier:
            steps += [{"step": earlier["abort_at_kv_len"] // 512}, {"abort": f"h{index}"}]
        steps.append("drain")
    return observed_case(row["config"], [*steps, request("query", row["query"])])


def by_the_rules(case):
    """Each request's hits and chunk ends, from the rules alone. Requests run one at a time."""
    oracle = Oracle(case, "witness")
    prompts = Prompts(oracle.config)
    for each in oracle.requests.values():
        prompts.add(each)
    rules = LightLLMRules(oracle.config, "main", prompts, Counter())
    answers = {}
    for step, following in zip(case.steps, [*case.steps[1:], "drain"], strict=True):
        if step == Action(evict="device"):
            rules.flush("device")
        if step == "drain" or not step.submit:
            continue
        name = step.submit.id
        rules.arrive(name)
        rules.match(name)
        position, length, ends = rules.load(name), prompts[name].length, []
        steps_left = getattr(following, "step", None) or length  # a request is stepped only to be aborted
        while position < length + step.submit.max_new_tokens - 1 and steps_left:
            is_prefill = position < length - 1
            end = rules.chunk_end(name) if is_prefill else position + 1
            rules.allocate(name, end - position)
            rules.advance(name, end)
            if is_prefill:
                rules.after_prefill(name)
                ends.append(end)
            position, steps_left = end, steps_left - 1
        rules.retire(name)
        if rules.host.in_flight:
            rules.settle((name, "offload", 0), ok=True)
        rules.release(name, is_complete=True)
        answers[name] = (rules.hits[name], ends)
    return answers


def by_the_engine(case):
    run = play(case)
    chunks = [chunk for batch in events_of(run, Ran) if batch.phase == "prefill" for chunk in batch.chunks]
    return {name: (run.reused(name, "main"), [c.end for c in chunks if c.request == name]) for name in run.outcomes}


both_sides = pytest.mark.parametrize("side", [by_the_rules, by_the_engine])


@both_sides
@pytest.mark.parametrize("row", OBSERVED["rows"], ids=lambda row: row["case"])
def test_resume_points_and_chunk_ends(side, row):
    # Upstream's own host figure can count a load that it skipped, so the resume point is what is compared.
    expected = Hits(row["gpu_hit"], row["resumed_at"] - row["gpu_hit"])
    assert side(row_case(row))["query"] == (expected, row["chunk_ends"])


@both_sides
def test_the_refactor_schedule(side):
    rows, steps = OBSERVED["seed_schedule"], []
    for index, row in enumerate(rows):
        if row["wave"] != rows[index - 1]["wave"]:
            steps.append("drain")
        steps.append(request(f"r{index}", row["prompt"]))
    expected = [(Hits(row["gpu_hit"], row["cpu_hit"]), row["chunk_ends"]) for row in rows]
    assert list(side(observed_case("seed", steps)).values()) == expected


@both_sides
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_hits_of_random_sequences(side, case):
    expected = {name: Hits(submit.expect.device, submit.expect.host) for name, submit in case.submits().items()}
    assert {name: hits for name, (hits, _) in side(case).items()} == expected


@pytest.mark.parametrize("mode", ["normal", "pd"])
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_random_sequences_pass_every_check(case, mode):
    assert check(case, mode=mode).findings == []
