"""What the user has set stays set, and a connector never runs without its options."""

from pathlib import Path
from random import Random

import pytest
from msgspec import convert

from hybridcheck.commands.bisect import bisect_report
from hybridcheck.commands.fuzz import Search, fuzz
from hybridcheck.core.errors import UsageError
from hybridcheck.core.findings import Finding
from hybridcheck.execution.target import Capabilities
from hybridcheck.schedule.case import Case
from hybridcheck.schedule.features import DRIVER_FEATURES, FEATURES
from hybridcheck.schedule.files import format_case, load_cases
from hybridcheck.schedule.fixed import connector_of
from hybridcheck.schedule.generate import FamilyGenerator
from hybridcheck.schedule.generate.choices import Choices
from hybridcheck.schedule.generate.configs import draw_config
from hybridcheck.schedule.generate.recipe import CONFIG_BYTES, small_recipe
from hybridcheck.schedule.validation import is_valid
from hybridcheck.stores.strategies import generate, simpler
from hybridcheck.subjects.base import Selection
from hybridcheck.subjects.known import Known, Need
from hybridcheck.subjects.results import Report, Result
from hybridcheck.subjects.single import SingleTarget, TracedSubject
from hybridcheck.targets.bundled import Bundled
from hybridcheck_reference.config import CONFIGS
from hybridcheck_reference.store import Promises
from support import submit

ALL = FEATURES | DRIVER_FEATURES | {"sglang-options"}
CONNECTOR = {"kv_connector": "mine:Connector", "kv_connector_extra_config": {"path": "mine"}, "host_pages": 1}
OTHERS = {"max_num_seqs": 3, "async_scheduling": True, "num_speculative_tokens": 1, "max_num_batched_tokens": 7}


class Recorder(TracedSubject):
    """It runs nothing. Each case fails, so that the shrinker takes away all that it may."""

    capabilities = Capabilities("", ("full",), ("witness",), ("normal", "pd"), ALL, policies={"full": "vllm"})

    def __init__(self):
        self.configs = []

    def check(self, case, model, modes, file=None):
        for mode in modes:
            self.configs.append(case.config)
            yield Result(case=case, model=model, mode=mode, answers=[], findings=[Finding("token", "wrong", "")])

    def always_had(self, keys):
        return len(self.configs) > 5 and all(keys.items() <= config.items() for config in self.configs)


def vllm_case(path, **config):
    steps = [submit("a", 30), submit("b", 30)]
    case = {"format": 1, "family": "full", "policy": "vllm", "config": config, "steps": steps}
    path.parent.mkdir(exist_ok=True)
    path.write_text(format_case(convert(case, Case)))
    return path


def search(failures, overrides, known=()):
    report = Report((subject := Recorder()).capabilities, [*known])
    fuzz(subject, Search(0, num_schedules=3, failures=failures), Selection(overrides=overrides), report)
    assert not report.error
    return subject, report


def test_a_search_shrinks_and_saves_a_case_with_all_that_was_set(tmp_path):
    subject, _ = search(tmp_path, CONNECTOR | OTHERS)
    [saved] = load_cases([tmp_path])
    assert subject.always_had(CONNECTOR | OTHERS)
    assert (CONNECTOR | OTHERS).items() <= saved.case.config.items()
    assert len(saved.case.steps) == 1


def test_a_key_that_was_set_by_its_shared_name_stays_too(tmp_path):
    assert search(tmp_path, {"mtp_step": 2})[0].always_had({"num_speculative_tokens": 2})


@pytest.mark.parametrize("connector", [CONNECTOR, {"kv_connector_extra_config": {"path": "mine"}, "host_pages": 1}])
def test_bisect_keeps_what_was_set_and_the_connector_of_a_file(tmp_path, connector):
    report = Report((subject := Recorder()).capabilities)
    path = vllm_case(tmp_path / "case.yaml", **connector, blocks_per_chunk=2, enable_kv_cache_events=True)
    best = bisect_report(subject, path, Selection(overrides=OTHERS), report, tmp_path / "failures")
    outcomes = {each.feature: each.outcome for each in best.experiments}
    without_host = [config for config in subject.configs if not config["host_pages"]]
    assert without_host and not any(map(connector_of, without_host))  # it may go only with all of its tier
    subject.configs = [config for config in subject.configs if config["host_pages"]]
    assert subject.always_had(connector | OTHERS | {"blocks_per_chunk": 2})
    assert "enable_kv_cache_events" not in best.case.config
    assert (
        outcomes["overlap scheduling"]
        == "cannot be turned off (that would change async_scheduling, which you have set)"
    )
    assert outcomes["the host tier"] == "still fails without"


@pytest.mark.parametrize("need", ["host", "overlap", Need(key="kv_connector", without=None)])
def test_a_condition_that_is_fixed_is_not_taken_away_and_the_excuse_is_inconclusive(tmp_path, need):
    subject, report = search(tmp_path, CONNECTOR | OTHERS, [Known(signature="wrong", reason="old", when=(need,))])
    assert subject.always_had(CONNECTOR | OTHERS)
    assert report.verdict == "inconclusive"
    assert any("which you have set" in doubt for doubt in report.all_doubts), report.all_doubts


@pytest.mark.parametrize(
    ("overrides", "saved"),
    [({}, {"kv_connector": "mine:Connector"}), ({"host_pages": 2}, CONNECTOR), (CONNECTOR | OTHERS, {})],
)
def test_a_saved_failure_runs_no_connector_but_the_one_that_is_set(tmp_path, overrides, saved):
    vllm_case(tmp_path / "old.yaml", **saved | {"host_pages": 4})
    subject, report = search(tmp_path, overrides)
    assert subject.always_had(overrides)
    assert {config.get("kv_connector") for config in subject.configs} == {overrides.get("kv_connector")}
    assert len(report.notes) == bool(saved)


def test_a_saved_failure_that_lost_its_options_is_given_those_that_are_set(tmp_path):
    path = vllm_case(tmp_path / "old.yaml", kv_connector="mine:Connector", host_pages=1)
    subject, report = search(tmp_path, CONNECTOR)
    assert subject.always_had(CONNECTOR)
    assert [result.file for result in report.results] == [path]


def test_another_policy_does_not_run_its_own_host_tier_for_a_connector(tmp_path):
    [file] = load_cases([vllm_case(tmp_path / "case.yaml", **CONNECTOR)])
    assert SingleTarget(Bundled()).lacks(file.case) == ["a connector of vllm"]


def test_a_store_keeps_its_options_while_its_case_is_shrunk():
    case = generate(Random(0), Promises("last", variants=({"folder": "mine"},)), ["page_first"])
    assert {str(each.variant) for each in simpler(case)} == {"{'folder': 'mine'}"}


def drawn(family, policy, overrides, count=12):
    generator, random = FamilyGenerator(family, ALL, overrides, policy), Random(0)
    return [generator.build(small_recipe(random)) for _ in range(count)]


KINDS = [key for key in CONFIGS if key[0] != "server"]


@pytest.mark.parametrize(("family", "policy"), KINDS)
def test_every_config_that_is_drawn_is_valid(family, policy, depth):
    """One that is not would end a search with an error, and some keys meet only once in hundreds of draws."""
    kind, random = CONFIGS[family, policy], Random(0)
    for _ in range(depth(2000, 50_000)):
        convert(kind.spelled(draw_config(Choices(random.randbytes(CONFIG_BYTES)), kind, ALL)), kind)


@pytest.mark.parametrize(("family", "policy"), KINDS)
def test_no_key_that_the_generator_draws_conflicts_with_the_rest_when_it_is_set(family, policy, depth):
    settings = {key: value for case in drawn(family, policy, {}, 60) for key, value in case.config.items()}
    for key in settings.keys() - {"device_tokens", "max_req_total_len", "max_model_len", "window_tokens"}:
        cases = drawn(family, policy, {key: settings[key]}, depth(3, 40))
        assert [case.config for case in cases if not is_valid(case) or case.config[key] != settings[key]] == []


@pytest.mark.parametrize(
    ("family", "policy", "overrides"),
    [
        ("full", "vllm", {"host_pages": 1}),
        ("full", "vllm", CONNECTOR),
        ("linear_window_full", "vllm", {"block_size": 5}),
        ("linear_full", "vllm", {"prefix_cache_retention_interval": 12}),
        ("deepseek_v4", "vllm", {"block_size": 24}),
        ("mla", "sglang", {"batch_max_tokens": 20}),
        ("linear_full", "lightllm", {"chunked_prefill_size": 100}),
    ],
)
def test_nor_does_a_value_that_it_never_draws(family, policy, overrides):
    assert all(map(is_valid, drawn(family, policy, overrides, 40)))


def test_nor_with_what_only_the_engine_would_refuse():
    for overrides in ({"overlap_schedule": True}, {"page_size": 32}):
        assert "no_buffer" not in {
            each.settings().mamba_radix_cache_strategy for each in drawn("linear_full", "sglang", overrides, 40)
        }
    assert not any(each.settings().enable_mixed_chunk for each in drawn("full", "sglang", {"mtp_step": 4}, 40))


@pytest.mark.parametrize("overrides", [{"device_tokens": 40}, {"max_model_len": 24}])
def test_a_search_passes_over_requests_that_do_not_fit_in_a_limit_that_is_set(tmp_path, overrides):
    subject = Recorder()
    report = Report(subject.capabilities, [Known(signature="wrong", reason="old")])
    fuzz(subject, Search(0, num_schedules=30, failures=tmp_path), Selection(overrides=overrides), report)
    assert (report.error, report.num_schedules) == (None, 30)


@pytest.mark.parametrize("overrides", [{"device_tokens": 1}, CONNECTOR | {"host_pages": 0}, {"block_size": 0}])
def test_a_setting_that_suits_no_schedule_is_still_refused(overrides):
    report = Report((subject := Recorder()).capabilities)
    fuzz(subject, Search(0, num_schedules=3, failures=Path("absent")), Selection(overrides=overrides), report)
    assert (type(report.error), subject.configs) == (UsageError, [])
