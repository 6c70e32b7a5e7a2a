"""Threads that take turns, and the time in which they live."""

import asyncio
import gc
import weakref

import pytest

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator.event_loop import ThreadLoop
from hybridcheck.simulator.stdlib import Event
from hybridcheck.simulator.world import Process


def test_threads_take_turns_in_a_fixed_order_and_a_sleeper_wakes_only_when_told_to(world):
    log, waiters, items = [], [], []

    def consume():
        world.wait(lambda: items, waiters)
        log.append(items.pop())

    def produce():
        world.sleep(0.01)
        items.append("page"), world.wake(waiters)

    world.spawn(consume), world.spawn(produce), world.settle()
    assert log == []
    world.main.process.wake_pollers(), world.settle()
    assert log == ["page"]


def test_a_caller_that_polls_without_returning_reaches_its_deadline(world):
    world.sleep(0.05)
    assert world.now_seconds == 0
    for _ in range(100_000):
        world.sleep(0.05)
    assert world.now_seconds > 5


def test_a_threads_error_reaches_the_caller_and_the_end_unwinds_the_others(world):
    unwound = []

    def wait_for_ever():
        try:
            world.wait(lambda: False, [])
        finally:
            unwound.append(True)

    world.spawn(wait_for_ever), world.spawn(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        world.settle()
    world.end()
    assert unwound == [True]
    with pytest.raises(TargetFault, match="none of its threads will do"):
        world.wait(lambda: False, [])


def test_a_timeout_follows_the_virtual_clock_and_not_the_steps(world):
    event, outcomes = Event(), []
    world.spawn(lambda: outcomes.append(event.wait(30)))
    for _ in range(100):
        world.tick(0.25)
    assert outcomes == []
    world.tick(6)
    assert outcomes == [False]


def test_a_call_that_blocks_takes_its_steps(world):
    ended = []
    world.spawn(lambda: (world.sleep_for_steps(3), ended.append(world.step))), world.settle()
    while world.is_busy:
        world.tick()
    assert ended == [3]


def test_a_thread_that_outlives_its_run_keeps_no_engine_alive(world):
    process = Process({})
    task, engine = world.spawn(lambda: world.sleep(60), process), weakref.ref(process)
    world.settle()
    del process
    world.end()
    gc.collect()
    assert task.dead and engine() is None


def test_a_call_that_is_queued_as_the_run_ends_leaves_no_task_to_a_later_run(world):
    loop, unwound = ThreadLoop(), []

    async def pull():
        try:
            await loop.create_future()
        finally:
            unwound.append(loop.is_closed())

    world.spawn(loop.run_forever), world.settle()
    asyncio.run_coroutine_threadsafe(pull(), loop)
    world.end()
    assert unwound == [False]
