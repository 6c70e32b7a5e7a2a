"""Prints what the `nixl` package, or with the argument `fake` our simulation of it, answers to an engine's calls."""

import os
import sys
from importlib import import_module

import numpy as np

os.environ.update(UCX_TLS="tcp,self", UCX_NET_DEVICES="lo", UCX_LOG_LEVEL="error", NIXL_LOG_LEVEL="FATAL")
BLOCK_BYTES, NUM_BLOCKS = 32, 6
OWN = "NIXL_INIT_AGENT"

if IS_FAKE := sys.argv[1:] == ["fake"]:
    from hybridcheck.simulator import nixl
    from hybridcheck.simulator.world import world

    nixl.install()
api = import_module("nixl._api")


class Side:
    def __init__(self, name, first_value):
        self.name, self.agent = name, api.nixl_agent(name, api.nixl_agent_config(capture_telemetry=True))
        self.memory = np.arange(NUM_BLOCKS, dtype=np.uint8).repeat(BLOCK_BYTES) + np.uint8(first_value)
        regions = self.agent.get_reg_descs([(self.memory.ctypes.data, self.memory.size, 0, "")], "DRAM")
        self.agent.register_memory(regions, backends=["UCX"])

    def blocks(self, size=BLOCK_BYTES, count=NUM_BLOCKS):
        rows = [(self.memory.ctypes.data + index * BLOCK_BYTES, size, 0) for index in range(count)]
        return self.agent.get_xfer_descs(rows, "DRAM")

    def strided(self, count=NUM_BLOCKS):
        return np.array([[self.memory.ctypes.data, BLOCK_BYTES, 0, BLOCK_BYTES, count]], np.uint64)


def poll(is_due):
    while not is_due():
        if IS_FAKE:
            world.tick()


def notifications(count):
    received = []
    poll(lambda: received.extend(far.agent.get_new_notifs().get("near", ())) or len(received) >= count)
    return received


def prepared(operation, near_indices, far_indices, near_side=None, note=b""):
    return agent.make_prepped_xfer(operation, near_side or local, near_indices, remote, far_indices, notif_msg=note)


def run(handle, num_notifications):
    agent.transfer(handle)
    poll(lambda: agent.check_xfer_state(handle) != "PROC")
    outcome = agent.check_xfer_state(handle), agent.get_xfer_telemetry(handle).totalBytes
    agent.release_xfer_handle(handle)
    return outcome, notifications(num_notifications), near.memory[::8].tolist(), far.memory[::8].tolist()


def answer(question, call):
    try:
        print(f"{question}: {call()!r}")
    except Exception as error:
        print(f"{question}: {type(error).__name__}")


near, far = Side("near", 100), Side("far", 200)
agent = near.agent
answer("a stranger is known", lambda: agent.check_remote_metadata("far"))
answer("notify a stranger", lambda: agent.send_notif("far", notif_msg=b"hello"))
answer("prepare a stranger's blocks", lambda: agent.prep_xfer_dlist("far", far.blocks()))
answer("add it", lambda: agent.add_remote_agent(far.agent.get_agent_metadata()))
answer("it is known", lambda: agent.check_remote_metadata(b"far"))
local, remote = agent.prep_xfer_dlist(OWN, near.blocks()), agent.prep_xfer_dlist("far", far.strided(), mem_type="DRAM")
halves = agent.prep_xfer_dlist(OWN, near.blocks(BLOCK_BYTES // 2))
answer("read", lambda: run(prepared("READ", [4, 1], [0, 5], note=b"read"), 1))
answer("write", lambda: run(prepared("WRITE", [0, 2], [3, 2], note=b"written"), 1))
answer("unprepared", lambda: run(agent.initialize_xfer("WRITE", near.blocks(8, 2), far.blocks(8, 2), "far", b"x"), 1))
answer("order", lambda: [agent.send_notif("far", notif_msg=each) for each in (b"1", b"2", b"3")] and notifications(3))
answer("nothing new", far.agent.get_new_notifs)
answer("beyond my memory", lambda: agent.prep_xfer_dlist(OWN, near.blocks(count=NUM_BLOCKS + 1)))
answer("beyond its memory", lambda: agent.prep_xfer_dlist("far", far.strided(NUM_BLOCKS + 1), mem_type="DRAM"))
answer("an index too high", lambda: prepared("READ", [NUM_BLOCKS], [0]))
answer("an index below zero", lambda: prepared("READ", [0], [-1]))
answer("more blocks on one side", lambda: prepared("WRITE", [0], [0, 1]))
answer("smaller blocks on one side", lambda: prepared("WRITE", [0], [0], halves))
answer("no blocks", lambda: prepared("READ", [], []))
answer("remove it", lambda: (agent.remove_remote_agent("far"), agent.check_remote_metadata("far")))
answer("read from it now", lambda: prepared("READ", [0], [0]))
answer("remove it again", lambda: agent.remove_remote_agent("far"))
