"""A server's golden, as it is written and as people edit it."""

import json
import math
from pathlib import Path
from unittest.mock import AsyncMock

import doubles
import pytest

from hybridcheck.servers import golden, subjects
from hybridcheck.servers.noise import Noise
from hybridcheck.servers.server import Server
from support import submit

PATH = Path("références du jour.json")
STEPS = [submit("é", 40), "drain", submit("b", 40)]


@pytest.fixture
def command(serve, run):
    server = serve(doubles.Vllm)

    def command(*words, path=PATH):
        return run(*words, "case.yaml", "--target", server.url, "--golden", path, steps=STEPS)[:2]

    command.server = server
    return command


def first_request(data):
    return next(iter(data["cases"].values()))["é"]


def test_an_editors_bom_crlf_and_tabs_change_nothing(command):
    assert command("golden", "record")[0] == 0
    PATH.write_text(
        json.dumps(json.loads(PATH.read_text()), indent="\t", ensure_ascii=False), "utf-8-sig", newline="\r\n"
    )
    status, output = command("verify")
    assert (status, "2 of 2 requests and 8 of 8 token IDs" in output) == (0, True), output


def test_no_edit_makes_a_golden_pass_unread(command):
    assert command("golden", "record")[0] == 0
    text = PATH.read_text()
    for edit, expected, cause in [
        (lambda data: data.update(format=2, new=1), 2, "upgrade hybridcheck"),
        (lambda data: data.update(tolerance=1e12), 2, "at tolerance"),
        (lambda data: data.update(tolerance=math.nan), 2, "at tolerance"),
        (lambda data: data["server"].update(mode="dp"), 2, "at server.mode"),
        (lambda data: data["alphabet"].update(hihg=9), 2, "did you mean `high`"),
        (lambda data: data["alphabet"].update(high=10**12), 2, "at alphabet.high"),
        (lambda data: data["alphabet"].update(low=5, high=5), 2, "`low` below `high`"),
        (lambda data: first_request(data).update(hit=-1), 2, "hit"),
        (lambda data: first_request(data).update(logprobs=[]), 2, "not those of the tokens"),
        (lambda data: first_request(data).update(tokens=[1 << 20] * 4), 2, "not those of the tokens"),
        (lambda data: first_request(data).update(tokens=[], logprobs=[]), 3, "and 0 in the golden"),
        (lambda data: next(iter(data["cases"].values())).pop("b"), 3, "no recording of this case"),
    ]:
        edit(data := json.loads(text))
        PATH.write_text(json.dumps(data))
        status, output = command("verify")
        assert (status, cause in output, "Traceback" in output) == (expected, True, False), output


def test_hits_that_an_earlier_run_left_are_not_asked_of_a_fresh_server(serve, run, monkeypatch):
    monkeypatch.setattr(Server, "_measure_page", AsyncMock(return_value=doubles.PAGE))  # or its probes would evict them
    steps = [submit("a", 300), "drain", submit("b", 300)]
    warm, fresh = (serve(doubles.LightLLMWithoutHost).url for _ in range(2))
    assert run("verify", "case.yaml", "--target", warm, steps=steps)[0] == 0
    status, output, _ = run("golden", "record", "case.yaml", "--target", warm, steps=steps)
    assert (status, "lacks the hits" in output) == (0, True), output
    status, output, _ = run("verify", "case.yaml", "--target", fresh, steps=steps)
    assert status == 0, output


def test_a_chosen_token_outside_the_likeliest_is_recorded(command):
    finish = command.server.finish

    def choose_the_tenth(job):
        job.tokens[-1] = doubles.top(finish(job).logprobs[-1], 10)[-1][0]
        return job

    command.server.finish = choose_the_tenth
    assert [command(*words)[0] for words in (("golden", "record"), ("verify",))] == [0, 0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("verify", "--launch", "absent {port}"), "gone.json: No such file"),
        (("compare", "launch:absent {port}", "launch:absent {port}"), "drop --golden"),
    ],
)
def test_a_golden_that_cannot_be_used_is_refused_before_any_server_starts(cli, words, cause):
    status, output = cli(*words, "--golden", "gone.json")
    assert (status, cause in output) == (2, True), output


def test_a_golden_that_would_not_load_is_not_written(command, monkeypatch, tmp_path):
    monkeypatch.setattr(golden, "MAX_RECORDED_BYTES", 100)
    status, output = command("golden", "record")
    assert (status, "record fewer cases" in output) == (2, True)

    async def boundless(server):
        return Noise(math.inf)

    monkeypatch.setattr(subjects, "calibrate", boundless)
    status, output = command("golden", "record")
    assert (status, "was not written" in output) == (3, True)
    assert {path.name for path in tmp_path.iterdir()} == {"case.yaml", "report.json"}
