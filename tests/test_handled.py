"""An exception that a target catches and logs is listed, and the outcome is judged."""

import logging
from contextlib import suppress

import pytest

from hybridcheck.core.errors import AdapterFault, TargetFault
from hybridcheck.execution.blame import Blame, LibraryError, Stopped, recognising_gaps
from hybridcheck.session.misfits import cause_of, misuses_a_stand_in
from hybridcheck.simulator.placeholders import Anything
from hybridcheck_engine.worker import Worker
from support import check, make_case, submit, wrap

LOG = logging.getLogger("engine")
CASE = make_case(submit("a", 9))


def logging_what_fails(work, method="exception"):
    try:
        work()
    except Exception:
        getattr(LOG, method)("it failed")


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize("method", ["exception", "error"])
def test_one_that_does_no_harm_is_listed_and_is_no_finding(monkeypatch, method):
    def step(original, worker):
        logging_what_fails(raising(OSError("no telemetry")), method)
        original(worker)

    wrap(monkeypatch, Worker, "step", step)
    result = check(CASE)
    [(place, message)] = result.handled.items()
    assert (result.findings, message) == ([], "OSError: no telemetry")
    assert place.startswith("test_handled.py:") and place.endswith(" in fail")


def test_a_step_that_always_fails_is_a_hang_that_shows_the_exception(monkeypatch):
    wrap(monkeypatch, Worker, "step", lambda *_: logging_what_fails(raising(KeyError("slot"))))
    [finding] = check(CASE).findings
    assert finding.signature == "hang.no-progress"
    assert "It had caught and logged KeyError: 'slot'" in finding.details


def test_a_loop_that_never_returns_is_a_crash_with_the_exception(monkeypatch):
    def step(*_):
        while True:
            logging_what_fails(lambda: {}["slot"])

    wrap(monkeypatch, Worker, "step", step)
    monkeypatch.setattr(LOG, "disabled", True)
    [finding] = check(CASE).findings
    assert finding.signature.startswith("crash.KeyError.test_handled.py") and "for ever" in finding.message


def test_one_that_is_logged_on_its_way_out_is_only_a_crash(monkeypatch):
    def step(*_):
        try:
            raise OSError("planted")
        except OSError:
            LOG.exception("giving up")
            raise

    wrap(monkeypatch, Worker, "step", step)
    result = check(CASE)
    assert ([finding.kind for finding in result.findings], result.handled) == (["crash"], {})


@pytest.mark.parametrize(
    "gap", [lambda: misuses_a_stand_in(), lambda: Anything().__missing__, lambda: cause_of(KeyError(), "engine")]
)
def test_one_of_ours_is_ours_however_well_it_is_caught(gap):
    with pytest.raises(AdapterFault), recognising_gaps(misuses_a_stand_in), Blame(0, ()), suppress(Exception):
        logging_what_fails(gap)


def test_harm_that_a_stand_in_saw_stays_a_finding():
    with pytest.raises(Stopped) as stopped, Blame(0, ()), suppress(Exception):
        logging_what_fails(raising(TargetFault("out-of-bounds", "a kernel reads past its tensor")))
    assert stopped.value.finding.signature == "crash.out-of-bounds"


def test_an_error_that_the_real_library_would_raise_may_be_handled():
    blame, before = Blame(0, ()), logging.Logger.exception
    with blame:
        logging_what_fails(raising(LibraryError("transport", "no such peer")))
    assert [event.message for event in blame.handled("main")] == ["LibraryError: no such peer"]
    assert logging.Logger.exception is before
