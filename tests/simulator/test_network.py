"""How the transfers of NIXL and Mooncake land and fail."""

import numpy as np
import pytest

from hybridcheck.core.errors import TargetFault
from hybridcheck.simulator import mooncake, nixl


@pytest.fixture
def memory():
    """A source and a target."""
    return np.ones(8, np.uint8), np.zeros(8, np.uint8)


@pytest.fixture
def write(node, memory):
    """An agent, its handle for a write that has not begun, and the peer."""
    agent, peer = nixl.nixl_agent("prefill"), nixl.nixl_agent("decode")
    near, far = (
        each.register_memory([(own.ctypes.data, 8, 0, "")]) for each, own in zip((agent, peer), memory, strict=True)
    )
    name = agent.add_remote_agent(peer.get_agent_metadata())
    return agent, agent.initialize_xfer("WRITE", near, far, name, b"done"), peer


def test_a_write_lands_in_halves_and_its_notification_follows(world, memory, write):
    agent, handle, peer = write
    agent.transfer(handle)
    seen = []
    while world.is_busy:
        world.tick()
        seen.append((memory[1].sum(), agent.check_xfer_state(handle), peer.get_new_notifs()))
    assert seen == [(0, "PROC", {}), (4, "PROC", {}), (4, "PROC", {}), (8, "DONE", {"prefill": [b"done"]})]


def test_one_that_fails_leaves_half_and_tells_the_peer_nothing(node, finish, memory, write):
    (agent, handle, peer), node.failure = write, "status"
    agent.transfer(handle), finish()
    assert (memory[1].sum(), agent.check_xfer_state(handle), peer.get_new_notifs()) == (4, "ERR", {})


def test_the_call_itself_may_raise(node, write):
    (agent, handle, _), node.failure = write, "raise"
    with pytest.raises(nixl.nixlBackendError):
        agent.transfer(handle)


@pytest.mark.parametrize(("failure", "num_bytes"), [(None, 0), ("late", 8)])
def test_only_a_late_one_lands_after_its_handle_is_released(node, finish, memory, write, failure, num_bytes):
    (agent, handle, _), node.failure = write, failure
    agent.transfer(handle), agent.release_xfer_handle(handle), finish()
    assert memory[1].sum() == num_bytes


@pytest.mark.parametrize(
    ("failure", "status", "on_return", "at_last"), [(None, 0, 8, 8), ("status", -1, 4, 4), ("late", -1, 4, 8)]
)
def test_mooncakes_write(node, finish, memory, failure, status, on_return, at_last):
    node.failure, engine, addresses = failure, mooncake.TransferEngine(), [each.ctypes.data for each in memory]
    engine.batch_register_memory(addresses, [8, 8])
    assert (engine.transfer_sync_write("decode", *addresses, 8), memory[1].sum()) == (status, on_return)
    finish()
    assert memory[1].sum() == at_last


def test_a_write_past_a_registered_buffer_is_a_finding_even_if_its_status_is_ignored(node, finish, memory):
    engine, addresses = mooncake.TransferEngine(), [each.ctypes.data for each in memory]
    engine.batch_register_memory(addresses, [8, 7])
    assert engine.transfer_sync_write("decode", *addresses, 8) == -1
    with pytest.raises(TargetFault, match="outside the registered"):
        finish()
