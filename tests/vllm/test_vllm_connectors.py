"""vLLM's own connectors by name, and one that a user has written."""

from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from vllm_cases import KNOWN, MARKS, PYTHON

from engines import unexcused
from hybridcheck.core.errors import UsageError
from hybridcheck.schedule.case import Case
from hybridcheck.targets import open_target
from hybridcheck.targets.child_options import ChildOptions
from hybridcheck_reference.events import Hits, Moved
from support import check, events_of, play, read_report, signatures, submit

pytestmark = [*MARKS, pytest.mark.xdist_group("connectors")]
HERE = str(Path(__file__).parent)
RESTORED = [submit("a", 33), "drain", {"evict": "device"}, submit("b", 33)]


def make(connector, *steps, family="full", **config):
    config = {"block_size": 8, "device_tokens": 256, "host_pages": 32, "kv_connector": connector} | config
    return msgspec.convert({"format": 1, "family": family, "policy": "vllm", "config": config, "steps": steps}, Case)


@pytest.fixture(scope="module")
def vllm():
    with closing(open_target("vllm", PYTHON, options=ChildOptions(imports=(HERE,)))) as target:
        yield target


@pytest.mark.parametrize("family", ["full", "linear_full"])
@pytest.mark.parametrize("connector", ["SimpleCPUOffloadConnector", "MooncakeStoreConnector"])
def test_one_of_vllms_own_restores_by_its_name_alone(vllm, connector, family):
    case = make(connector, *RESTORED, family=family)
    assert signatures(case, target=vllm) == []
    assert play(case, target=vllm).reused("b", "main") == Hits(0, 32)


def test_an_eviction_leaves_the_hash_of_a_block_that_a_connector_is_still_storing(vllm):
    both = [submit(name, 25, name, delay={"offload": [6]}) for name in "ab"]
    steps = *both, {"until": {"id": "b", "tokens": 25}}, {"abort": "b"}, {"evict": "device"}
    chunks = {"max_num_batched_tokens": 15, "long_prefill_token_threshold": 11}
    case = make("SimpleCPUOffloadConnector", *steps, async_scheduling=True, **chunks)
    assert signatures(case, target=vllm) == []


def test_a_schedule_fails_a_load_of_the_mooncake_store_and_the_request_is_computed(vllm):
    case = make("MooncakeStoreConnector", *RESTORED[:3], submit("b", 33, fail={"load": 0}))
    assert signatures(case, target=vllm) == []
    assert [each.ok for each in events_of(play(case, target=vllm), Moved) if each.link == "load"] == [False]


def test_a_connector_of_the_users_own_is_judged(vllm):
    assert play(make("own_connector:Remembering", *RESTORED), target=vllm).reused("b", "main") == Hits(0, 32)
    assert signatures(make("own_connector:Remembering", *RESTORED), target=vllm) == []
    assert signatures(make("own_connector:OffByOne", *RESTORED), target=vllm) == ["state.resumed.kv.host-load.ahead"]


def test_a_delay_reaches_the_copies_on_its_own_stream(vllm):
    def case(delay):
        first = submit("a", 33, max_new_tokens=1, delay={"offload": [delay]})
        steps = first, {"step": 3}, submit("x", 33, "X"), "drain", {"evict": "device"}, submit("b", 33)
        return make("own_connector:OnAStream", *steps, num_gpu_blocks_override=6)

    assert signatures(case(0), target=vllm) == []
    assert signatures(case(9), target=vllm) == ["state.late-store"]


def test_it_is_held_to_what_its_hooks_say_that_it_retains(vllm):
    assert signatures(make("own_connector:Forgetting", *RESTORED), target=vllm) == []
    hooks = {"connector_hooks": "own_connector"}
    assert signatures(make("own_connector:Forgetting", *RESTORED, **hooks), target=vllm) == ["hit.lost.host"]
    assert signatures(make("own_connector:Remembering", *RESTORED, **hooks), target=vllm) == []


def test_each_run_gets_an_empty_folder_that_is_then_deleted(vllm, tmp_path):
    options = {"folder": "{dir}", "record": str(tmp_path / "seen")}
    for _ in range(2):
        hooks = {"connector_hooks": "own_connector", "kv_connector_extra_config": options}
        assert not check(make("own_connector:Remembering", *RESTORED, **hooks), target=vllm).findings
    seen = [line.split() for line in (tmp_path / "seen").read_text().splitlines()]
    assert [(Path(folder).is_absolute(), Path(folder).exists(), count) for folder, count in seen] == [
        (True, False, "0")
    ] * 2


@pytest.mark.parametrize(
    ("name", "cause"), [("absent:Connector", "no module `absent`"), ("own_connector:Typo", "no `Typo`")]
)
def test_a_name_that_leads_nowhere_is_the_users_mistake(vllm, name, cause):
    with pytest.raises(UsageError, match=cause):
        play(make(name, submit("a", 9)), target=vllm)


def test_a_search_draws_again_the_sizes_that_a_connector_refuses(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", HERE)
    options = ["--target", "vllm", "--python", PYTHON, "--family", "full", "--mode", "normal", "--json", "r.json"]
    _, output = cli(
        "fuzz", *options, "--seed", 1, "--schedules", 2, "--set", "kv_connector=own_connector:OnlyBlocksOfEight"
    )
    assert read_report()["stats"]["schedules"] == 2 and "options" not in read_report()["not_checked"], output


def test_a_search_of_the_file_tier_is_inconclusive_if_nothing_is_restored(cli):
    options = ["--target", "vllm", "--python", PYTHON, "--family", "full", "--mode", "normal"]
    no_hits = "--set", "secondary_tier=fs", "--set", "block_size=4096"
    status, output = cli("fuzz", *options, *no_hits, "--seed", 1, "--schedules", 1)
    assert (status, "no request was restored through the connector" in output) == (3, True), output
    assert "Restored through the connector in 0 of 1 generated schedules." in output


def test_endless_stores_keep_their_signature_while_a_request_waits_for_its_lease_to_end(vllm):
    prompts = [submit("a", 8, "A", 1), *(submit(name, 5, "B", 1) for name in "bcd")]
    unread = {"submit": {"id": "e", "prompt": [["B", 1]], "max_new_tokens": 17, "fail": {"pd": 0}}}
    sizes = {"block_size": 4, "sliding_window": 11, "window_block_size": 2, "device_tokens": 66, "blocks_per_chunk": 2}
    lazy = {"kv_connector_extra_config": {"lazy_offload": True}, "host_pages": 2}
    case = make("SimpleCPUOffloadConnector", *prompts, unread, family="linear_window_full", **sizes, **lazy)
    assert signatures(case, mode="pd", target=vllm) == ["crash.endless-stores"]


def test_a_pinned_window_keeps_its_signature_when_each_try_takes_many_chunks(vllm):
    sizes = {"compress_ratios": [4, 16], "block_size": 16, "sliding_window": 24, "window_block_size": 8}
    sizes |= {"max_num_batched_tokens": 7, "host_pages": 4, "device_tokens": 330, "num_gpu_blocks_override": 26}
    steps = [submit("a", 161, "A", 1)]
    case = make("MooncakeStoreConnector", *steps, family="deepseek_v4", offload_prompt_only=False, **sizes)
    assert signatures(case, target=vllm) == ["crash.pinned-window"]


def test_loads_that_time_out_after_a_crossed_admission_are_excused_as_that(vllm):
    edited = [["A", 7], ["X", 1], ["A", 34], ["B", 13]]
    steps = [submit("a", 77, "A", 1), "drain", submit("b", 1, "A", 1, prompt=edited, delay={"offload": [6]})]
    steps += [submit("c", 10, "C", 1), submit("d", 1, "D", 1), {"step": 4}]
    steps.append(submit("e", 1, "D", 1, prompt=[["D", 1], ["E", 18]], priority=-1))
    sizes = {"block_size": 6, "sliding_window": 9, "window_block_size": 3, "max_num_batched_tokens": 12}
    case = make(
        "MooncakeStoreConnector", *steps, family="window_full", pd_connector="mooncake", device_tokens=83, **sizes
    )
    assert "crash.blocked-loads" in signatures(case, mode="pd", target=vllm)
    assert unexcused(msgspec.structs.replace(case, modes=("pd",)), vllm, KNOWN) == []
