from types import SimpleNamespace

import pytest

from hybridcheck.session import after, before, wrap
from hybridcheck.session.hooks import HookErrors
from hybridcheck.simulator.world import Process


@pytest.fixture
def pool(world):
    class Pool:
        def take(self, count, owner="nobody", *, pinned=False):
            return [*range(count)]

    return Pool()


def test_a_hook_gets_the_parameters_that_it_names_however_they_are_passed(pool):
    seen = []
    after(pool, "take", lambda pinned, owner, result: seen.append((owner, pinned, result)))
    pool.take(1), pool.take(2, "a", pinned=True), pool.take(owner="b", count=0)
    assert seen == [("nobody", False, [0]), ("a", True, [0, 1]), ("b", False, [])]


def test_one_that_names_a_parameter_that_is_gone_fails_as_it_is_put_on(pool):
    with pytest.raises(TypeError, match="take has no parameter `size`"):
        before(pool, "take", lambda size: None)


def test_a_wrapper_may_change_the_result_or_take_the_calls_place(pool):
    def refuse_large(count):
        return None if count > 2 else [*(yield), "more"]

    wrap(pool, "take", refuse_large)
    assert (pool.take(1), pool.take(3)) == ([0, "more"], None)


def test_a_caller_that_leaves_an_argument_out_gets_the_methods_own_error(pool):
    before(pool, "take", lambda count: None)
    with pytest.raises(TypeError, match=r"Pool.take\(\) missing 1 required"):
        pool.take()


def test_one_on_a_class_hears_only_its_own_node_and_ends_with_the_run(world, pool):
    own, other, seen, method = Process({}), Process({}), [], type(pool).take
    own.owner, other.owner = SimpleNamespace(), SimpleNamespace()
    with own:
        before(type(pool), "take", lambda instance, count: seen.append((instance, count)))
        pool.take(1)
    with other:
        pool.take(2)
    world.end()
    assert (seen, type(pool).take) == ([(pool, 1)], method)


def test_a_wrapper_may_handle_what_the_call_raises(pool):
    def take_none():
        try:
            return (yield)
        except TypeError:
            return []

    wrap(pool, "take", take_none)
    assert (pool.take(1), pool.take("one")) == ([0], [])


@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_an_error_that_it_lets_through_is_still_the_engines(world, kind):
    def fail():
        raise kind

    def watch():
        return (yield)

    wrap(engine := SimpleNamespace(fail=fail), "fail", watch)
    with pytest.raises(kind) as raised:
        engine.fail()
    assert ([entry.name for entry in raised.traceback[1:]], world.shared(HookErrors)) == (["passed_on", "fail"], [])
