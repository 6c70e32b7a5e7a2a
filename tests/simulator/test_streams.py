"""What each kind of wait does and does not promise about a copy."""

import weakref

import numpy as np
import pytest

from hybridcheck.simulator import streams
from hybridcheck.simulator.transfers import RUBBISH, Piece


@pytest.fixture(autouse=True)
def device(node, monkeypatch):
    monkeypatch.setattr("torch.cuda.set_stream", streams.set_stream)


def start_copy(kind, source=None, after=None):
    """On a stream of its own. Returns the source, the target and an event that follows it."""
    source, target = np.ones(8, np.uint8) if source is None else source, np.zeros(8, np.uint8)
    stream = streams.Stream()
    if after:
        stream.wait_stream(after)
    with stream:
        streams.copy_bytes(kind, [Piece(target.ctypes.data, source.ctypes.data, 8)])
    return source, target, stream.record_event()


def test_a_copy_lands_no_sooner_than_the_schedule_says(world):
    _, target, event = start_copy("to host")
    seen = []
    for _ in range(4):
        world.tick()
        seen.append((event.query(), bool(target.any())))
    assert seen == [(False, False)] * 3 + [(True, True)]


def test_an_event_that_outlives_its_work_does_not_keep_what_that_used():
    def read():
        return tuple

    event, kept = streams.Event(), weakref.ref(read)
    event.last = [streams.Work((), read, True, 1)]
    del read
    assert kept()
    event.synchronize()
    assert not kept()


def test_a_source_that_is_reused_with_no_wait_corrupts_the_copy(finish):
    source, target, _ = start_copy("to host")
    source[:] = 9
    finish()
    assert target.tolist() == [9] * 8


def test_a_wait_on_the_host_lands_it():
    _, target, event = start_copy("to host")
    event.synchronize()
    assert target.all() and event.query()


def test_a_wait_on_the_device_protects_the_source_and_does_not_fill_the_host(finish):
    source, target, event = start_copy("to host")
    event.wait()
    source[:] = 9
    assert not target.any() and not event.query()
    finish()
    assert target.tolist() == [1] * 8


def test_a_wait_on_the_device_is_enough_for_a_load():
    _, target, event = start_copy("to device")
    assert not target.any()
    event.wait()
    assert target.all()


def test_a_short_copy_waits_for_the_long_one_ahead_of_it(world, node):
    with streams.Stream() as stream:
        streams.copy("to host", lambda: tuple)
    node.num_steps = 0
    _, target, _ = start_copy("to host", after=stream)
    world.tick()
    assert not target.any()


@pytest.mark.parametrize(("waits", "expected"), [(True, [1] * 8), (False, [1] * 4 + [RUBBISH] * 4)])
def test_a_copy_that_does_not_wait_for_a_kernel_loses_the_bytes_that_it_writes(finish, waits, expected):
    source = np.ones(8, np.uint8)
    streams.begin_kernel()
    streams.end_kernel(lambda: [(source.ctypes.data + 4, 4)])
    _, target, _ = start_copy("to host", source, streams.current_stream() if waits else None)
    finish()
    assert target.tolist() == expected


def test_a_copy_that_fails_raises(node):
    node.failure = "status"
    with pytest.raises(streams.CudaError):
        start_copy("to device")
