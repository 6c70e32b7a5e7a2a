"""The LightLLM, SGLang and vLLM adapters, over real HTTP against test doubles. No live server runs here."""

import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import doubles
import msgspec
import pytest
import torch

from hybridcheck import Bench
from hybridcheck.servers.apis.base import Facts
from hybridcheck.servers.apis.vllm import Vllm
from hybridcheck.servers.http import Http
from hybridcheck.servers.options import ServerOptions
from hybridcheck.servers.replies import Reply
from hybridcheck.servers.server import Server
from hybridcheck.servers.strategies import ServerGenerator
from hybridcheck.servers.verdicts import agreement
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.pd.workers import DecodeWorker
from support import submit, wrap

WITH_COLD_RUNS = [doubles.LightLLMWithoutHost, doubles.SGLang, doubles.Vllm]
REPEAT = [submit("a", 300), "drain", submit("b", 300)]


def blur_restored_state(monkeypatch):
    def restore(original, live, sequence, *arguments):
        original(live, sequence, *arguments)
        live.read(sequence)[1].view(torch.float32).mul_(0.999)

    wrap(monkeypatch, LinearState, "restore", restore)


@pytest.mark.parametrize("double", [*WITH_COLD_RUNS, doubles.LightLLM, doubles.LightLLMMaster])
def test_a_first_run_needs_only_a_url_and_flushes_nothing(serve, run, calibrated, double):
    server = serve(double)
    status, output, report = run("verify", "--target", server.url)
    assert status == 0, output
    assert report["paths"]["hit against a cold run"] > 0
    assert not [path for path in server.paths if "flush" in path or "reset" in path]


@pytest.mark.parametrize("double", WITH_COLD_RUNS)
def test_a_search_raises_no_false_alarm(serve, run, double, depth):
    options = ["--seed", 1, "--schedules", depth(4, 20), "--allow-flush"]
    status, output, _ = run("fuzz", "--target", serve(double).url, *options)
    assert status == 0, output


def test_sglangs_incremental_stream_gives_what_its_cumulative_one_does(serve, run):
    status, output, _ = run("compare", serve(doubles.SGLang).url, serve(doubles.IncrementalSGLang).url, "case.yaml")
    assert (status, "8 of 8 token IDs" in output) == (0, True), output


@pytest.mark.parametrize("double", [*WITH_COLD_RUNS, doubles.LightLLM])
def test_a_slightly_wrong_state_is_caught_under_equal_tokens(serve, run, calibrated, monkeypatch, double):
    blur_restored_state(monkeypatch)
    status, output, report = run("verify", "case.yaml", "--target", serve(double).url)
    assert (status, report["signatures"], report["findings"][0]["kind"]) == (1, ["diverged.hit"], "state"), output


@pytest.mark.parametrize(("when", "status"), [(["reuse"], 0), (["reuse", "aborts"], 1), (["reuse", "drafts"], 3)])
def test_a_known_finding_is_replayed_as_far_as_a_server_allows(serve, run, calibrated, monkeypatch, when, status):
    blur_restored_state(monkeypatch)
    Path("known.yaml").write_text(f"format: 1\nknown: [{{signature: diverged.hit, reason: old, when: {when}}}]")
    done, output, _ = run("verify", "case.yaml", "--target", serve(doubles.Vllm).url, "--known", "known.yaml")
    assert done == status, output


def test_a_request_that_was_cut_before_its_hit_was_told_is_not_said_to_have_had_none(serve, run, monkeypatch):
    blur_restored_state(monkeypatch)
    steps = [submit("a", 300), "drain", submit("b", 300, max_new_tokens=200), {"step": 1}, {"abort": "b"}]
    status, output, report = run("verify", "case.yaml", "--target", serve(doubles.Vllm).url, steps=steps)
    assert (status, report["signatures"], "hit of 0" in output) == (1, ["diverged.hit"], False), output


def test_a_known_cause_of_noise_is_named_and_does_not_hide_a_wrong_state(serve, run, monkeypatch):
    async def facts(original, api):
        return replace(await original(api), hidden_noise="Try -np 1.")

    wrap(monkeypatch, Vllm, "facts", facts)
    blur_restored_state(monkeypatch)
    status, output, report = run("verify", "case.yaml", "--target", serve(doubles.Vllm).url)
    assert (status, report["signatures"], "Try -np 1." in output) == (1, ["diverged.hit"], True)


@pytest.mark.soak
def test_a_search_shrinks_a_fault_on_a_server_that_it_may_not_flush_and_bisect_says_what_it_needs(
    serve, run, monkeypatch
):
    wrap(monkeypatch, Recurrent, "resume", lambda resume, kind, sequence, node: resume(kind, sequence, None))
    url = serve(doubles.LightLLMWithoutHost).url
    _, output, report = run("fuzz", "--target", url, "--seed", 1, "--schedules", 8)
    [path] = {finding["case_file"] for finding in report["findings"] if finding["signature"] == "diverged.hit"}
    assert Path(path).read_text().count("submit") == 2, output
    assert re.search("Passes without: reuse", run("bisect", path, "--target", url)[1])


@pytest.mark.parametrize(
    ("double", "options"),
    [(doubles.SGLang, []), (doubles.LightLLM, ["--log", "log"]), (doubles.LightLLMMaster, ["--log", "log"])],
)
def test_hits_are_read_by_tier_after_filler_has_pushed_a_prompt_to_the_host(serve, run, tmp_path, double, options):
    server = serve(double)
    steps = [*REPEAT[:2], submit("b", 300, expect={"device": 288}), {"evict": "device"}]
    steps.append(submit("c", 300, expect={"device": 0, "host": 288}))
    with (tmp_path / "log").open("w") as server.log:
        status, output, report = run("verify", "case.yaml", "--target", server.url, *options, steps=steps)
    assert (status, report["runs"][0]["requests"][2]["hits"]["host"]) == (0, 288), output


@pytest.mark.parametrize(("is_filler", "found"), [(True, []), (False, ["hit.undue"])])
def test_a_hit_on_a_filler_is_due_and_one_on_an_unknown_prompt_is_not(serve, run, monkeypatch, is_filler, found):
    server, start = serve(doubles.LightLLMWithoutHost), tuple(range(100, 356))
    steps = [submit("a", 40), "drain", submit("b", 1, prompt=[{"tokens": [*start, 7, 8]}])]

    def another_client(job):
        if len(job.prompt) == 40:
            server.finish(server.start([*start, 9], 1))

    monkeypatch.setattr(Server, "is_isolated", True)
    if is_filler:
        wrap(monkeypatch, Server, "unrelated", lambda original, own, count: (start + original(own, count))[:count])
        steps.insert(2, {"evict": "device"})
    else:
        server.mishap = another_client
    _, output, report = run("verify", "case.yaml", "--target", server.url, steps=steps)
    assert (report["signatures"], report["paths"]["cache hit"]) == (found, 1), output


def test_a_tier_is_flushed_only_when_that_is_allowed(serve, run):
    server, steps = serve(doubles.Vllm), [*REPEAT, {"evict": "host"}, submit("c", 300, expect={"device": 0, "host": 0})]
    status, output, _ = run("verify", "case.yaml", "--target", server.url, steps=steps)
    assert (status, "needs --allow-flush" in output) == (3, True)
    assert run("verify", "case.yaml", "--target", server.url, "--allow-flush", steps=steps)[0] == 0


@pytest.mark.parametrize("double", [doubles.SGLang, doubles.Vllm])
def test_a_flush_that_is_refused_for_a_moment_is_tried_again(serve, run, monkeypatch, double):
    monkeypatch.setattr("hybridcheck.servers.server.FLUSH_PAUSE_SECONDS", 0)
    server, steps = serve(double), [*REPEAT, {"evict": "host"}, submit("c", 300, expect={"device": 0})]
    for server.num_busy_flushes, status in ((3, 0), (1000, 3)):
        found = run("verify", "case.yaml", "--target", server.url, "--allow-flush", steps=steps)
        assert found[0] == status, found[1]


def test_no_hit_is_required_on_a_request_that_was_refused(serve, run):
    server, steps = serve(doubles.SGLang), [submit("a", 301), "drain", submit("b", 300, expect={"device": 288})]
    server.mishap = lambda job: server.flush("device", "host") and "503" if len(job.prompt) == 301 else None
    status, output, _ = run("verify", "case.yaml", "--target", server.url, steps=steps)
    assert (status, "request a was refused" in output) == (3, True), output


def test_any_namespace_suits_vllm_and_two_stay_apart(serve, run):
    first, second = "me@example/a\\" + "x" * 40, "me@example/b"
    steps = [submit("a", 300, namespace=first), "drain", submit("b", 300, namespace=second, expect={"device": 0})]
    steps += ["drain", submit("c", 300, namespace=first, expect={"device": 288})]
    status, output, _ = run("verify", "case.yaml", "--target", serve(doubles.Vllm).url, steps=steps)
    assert status == 0, output


def meet(double, **options):
    with closing(Server(double.url, ServerOptions(**options), lambda _: None)) as server:
        return server.facts


def test_the_grid_of_hits_is_measured_where_a_page_is_one_token(serve):
    assert meet(serve(doubles.SGLangWithPagesOfOne)).page_tokens == doubles.PAGE


def test_a_router_needs_no_length_in_its_model_card(serve):
    router = serve(doubles.SglRouter)
    assert (meet(router).mode, meet(router).context_tokens) == ("pd", doubles.CONTEXT - 6)
    assert meet(router, context_tokens=500).context_tokens == 500


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("double", WITH_COLD_RUNS)
def test_a_searchs_first_schedule_has_a_hit(serve, run, double, seed):
    status, output, report = run("fuzz", "--target", serve(double).url, "--seed", seed, "--schedules", 1)
    assert (report["paths"]["hit against a cold run"] > 0, report["findings"]) == (True, []), (status, output)


def test_a_server_that_reports_no_hit_is_not_a_pass(serve, run):
    server = serve(doubles.Vllm)
    server.gives_details = False
    status, output, report = run("verify", "case.yaml", "--target", server.url)
    assert (status, "--enable-prompt-tokens-details" in output, report["outcomes"]["path not exercised"]) == (
        3,
        True,
        1,
    )


@pytest.mark.parametrize("double", WITH_COLD_RUNS)
@pytest.mark.parametrize(
    ("mishap", "status", "signatures"),
    [
        ("500", 1, ["crash.http-500"]),
        ("400", 3, []),
        ("429", 3, []),
        ("503", 3, []),
        ("cut", 1, ["crash.stream-cut"]),
        ("stall", 1, ["hang.hung"]),
    ],
)
def test_errors_cut_streams_and_stalls_are_kept_apart(serve, run, monkeypatch, double, mishap, status, signatures):
    server, clients = serve(double), []
    wrap(
        monkeypatch,
        Http,
        "__init__",
        lambda original, http, *arguments: clients.append(http) or original(http, *arguments),
    )

    def plant(job):
        if len(job.prompt) == 301 and mishap == "stall":  # only the request that will stall gets a short deadline
            clients[0].timeout_seconds = 0.5
        return mishap if len(job.prompt) == 300 else None

    server.mishap = lambda job: plant(job) if len(job.prompt) == 301 or job.hits.device else None
    steps = [submit("a", 301), "drain", submit("b", 300)]
    if (double, mishap) == (doubles.SGLang, "500"):  # its HTTP status is 200
        signatures = ["crash.http-error"]
    found = run("verify", "case.yaml", "--target", server.url, steps=steps)
    assert (found[0], found[2]["signatures"], "planted" in found[1]) == (status, signatures, mishap.isdigit()), found[1]


def test_a_server_that_dies_is_a_finding_and_ends_the_search(serve, run):
    server = serve(doubles.SGLang)

    def die(job):
        if job.hits.device:
            server.server.shutdown(), server.server.server_close()
            return "cut"
        return None

    server.mishap = die
    status, output, report = run("fuzz", "--target", server.url, "--seed", 1)
    assert (status, report["signatures"], "the rest did not run" in output) == (1, ["crash.server-died"], True)


def test_cold_runs_that_do_not_repeat_are_not_blamed_on_the_cache(serve, run, monkeypatch):
    def initialise(original, live, sequence):
        original(live, sequence)
        live.read(sequence)[1].fill_((0x3F000000 + 0x100000 * (int(sequence.id) % 7)) * (sequence.num_tokens == 1))

    wrap(monkeypatch, LinearState, "initialise", initialise)
    _, _, report = run("verify", "case.yaml", "--target", serve(doubles.Vllm).url, steps=[submit("a", 1)])
    assert report["signatures"] == ["cold-runs-unstable"]


def test_a_flip_is_a_near_tie_only_within_the_noise():
    def reply(token, first, second):
        return Reply([7, token], [{7: -0.1}, {1: first, 2: second}])

    assert agreement(reply(1, -1.00, -1.01), reply(2, -1.01, -1.00), 0.02) == "near-tie"
    assert agreement(reply(1, -1.00, -1.01), reply(2, -1.01, -1.00), 0.001) == "diverged"
    assert agreement(reply(1, -1.0, -2.0), reply(2, -1.0, -2.0), 0.02) == "diverged"
    assert agreement(reply(1, -1.0, -2.0), reply(1, -1.0, float("nan")), 0.02) == "diverged"
    assert [agreement(reply(1, -1, -2), reply(1, -1, second), 0.02) for second in (-2, -2.01)] == [
        "identical",
        "within noise",
    ]


def test_a_near_tie_keeps_the_gate_shut_unless_it_is_let_pass(serve, run):
    server = serve(doubles.Vllm)
    finish = server.finish

    def tie(job):
        step = finish(job).logprobs[-1]
        first, second = (token for token, _ in doubles.top(step, 2))
        step[second] = step[first] - 1e-6
        job.tokens[-1] = second if job.hits.device else first
        return job

    server.finish = tie
    status, output, _ = run("verify", "case.yaml", "--target", server.url)
    assert (status, "flips at a near-tie" in output) == (3, True)
    assert run("verify", "case.yaml", "--target", server.url, "--near-ties-pass")[0] == 0


def test_a_golden_from_main_passes_on_pd_and_fails_on_a_broken_branch(serve, run, monkeypatch, tmp_path):
    assert run("golden", "record", "case.yaml", "--target", serve(doubles.LightLLM).url, "--text")[0] == 0
    golden = json.loads((tmp_path / "server-golden.json").read_text())
    assert (golden["server"]["model"], golden["server"]["options"]["chunked_prefill_size"]) == ("tiny", "256")
    status, output, _ = run("verify", "case.yaml", "--target", serve(doubles.LightLLMMaster).url)
    assert (status, "2 of 2 requests and 8 of 8 token IDs" in output, "mode normal -> pd" in output) == (
        0,
        True,
        True,
    ), output

    wrap(monkeypatch, Recurrent, "can_publish", lambda *arguments: False)
    assert (
        "differs.lost-hit"
        in run("golden", "diff", "case.yaml", "--target", serve(doubles.LightLLMWithoutHost).url)[2]["signatures"]
    )


def test_a_run_with_a_finding_is_not_recorded(serve, run, monkeypatch, tmp_path):
    blur_restored_state(monkeypatch)
    assert run("golden", "record", "case.yaml", "--target", serve(doubles.SGLang).url)[0] == 1
    assert not (tmp_path / "server-golden.json").exists()


def test_compare_sends_both_sides_the_same_text_and_sees_a_bad_handoff(serve, run, monkeypatch):
    steps = [*REPEAT, "drain", {"submit": {"id": "c", "prompt": [["A", 300], {"output": "a"}], "max_new_tokens": 4}}]
    sides = [serve(double).url for double in (doubles.LightLLM, doubles.LightLLMMaster)]
    status, output, _ = run("compare", *sides, "case.yaml", steps=steps)
    assert (status, "3 of 3 requests and 12 of 12 token IDs" in output) == (0, True), output

    wrap(
        monkeypatch,
        DecodeWorker,
        "write_page",
        lambda write, worker, page, words: write(worker, page, words * (page.kind == "kv")),
    )
    assert "differs.diverged" in run("compare", *sides, "case.yaml")[2]["signatures"]


def test_the_api_key_comes_from_the_environment_and_shows_nowhere(serve, run, monkeypatch, tmp_path):
    server, key = serve(doubles.SGLang), "sk-0123456789abcdef"
    server.key = key
    status, output, _ = run("verify", "case.yaml", "--target", server.url)
    assert (status, "HYBRIDCHECK_API_KEY" in output) == (2, True)
    monkeypatch.setenv("HYBRIDCHECK_API_KEY", key)
    assert run("golden", "record", "case.yaml", "--target", server.url)[0] == 0
    server.mishap = lambda job: "500" if job.hits.device else None
    status, output, _ = run("verify", "case.yaml", "--target", server.url, "--html", "r.html", "--junit", "r.xml")
    assert (status, "Bearer ***" in output) == (1, True)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and key in path.read_text(errors="replace")] == []


@pytest.mark.parametrize("key", ["test", "1"])
def test_a_short_key_is_masked_and_corrupts_no_report(serve, run, monkeypatch, key):
    server = serve(doubles.Vllm)
    server.mishap = lambda job: "500" if job.hits.device and len(job.prompt) == 300 else None
    monkeypatch.setenv("HYBRIDCHECK_API_KEY", key)
    status, output, report = run("verify", "case.yaml", "--target", server.url, "--junit", "r.xml")
    assert status == 1, output
    assert ("Bearer ***" in output, report["format"], ElementTree.parse("r.xml").getroot().tag) == (
        True,
        1,
        "testsuites",
    )


def test_a_bench_takes_a_url_and_a_server_says_what_it_cannot_show(serve, run):
    url = serve(doubles.SGLang).url
    _, _, report = run("verify", "case.yaml", "--target", url)
    assert (report["examined"]["tokens"], report["not_checked"]["slots"]) == (8, "a server does not show them")
    with Bench(url) as bench:
        bench.verify("case.yaml")


def test_any_mutation_of_an_opener_has_a_request():
    generator = ServerGenerator(Facts("model", 4096), (), frozenset())
    opener = generator.openers()[0]
    recipes = (msgspec.structs.replace(opener, config=bytes([first]) * 48) for first in range(256))
    assert all(generator.build(recipe).submits() for recipe in recipes)
