"""Prefill and decode: the proxy's part, and that of NIXL's workers. Which blocks go where is vLLM's decision."""

from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from hybridcheck.core.errors import TargetFault
from hybridcheck.drivers.vllm.deployment import Deployment
from hybridcheck.drivers.vllm.executor import Step
from hybridcheck.drivers.vllm.node import Node
from hybridcheck.drivers.vllm.requests import Tracked
from hybridcheck.drivers.vllm.source import their
from hybridcheck_reference import events
from hybridcheck_reference.config import UNWRITTEN
from hybridcheck_reference.events import Hits, Request


@dataclass
class Pull:
    tracked: Tracked
    mine: Any
    theirs: Any
    is_awaited: bool
    due_step: int = 0
    fails: bool = False


class Pair(Deployment):
    def start(self) -> None:
        self._pulls: list[Pull] = []
        self._read, self._held, self.pulled = set[str](), set[str](), set[str]()
        self.nodes.append(Prefill(self, "prefill"))
        self.nodes.append(Decode(self, "decode"))

    def submit(self, request: Request) -> None:
        self.nodes[0].submit(request, 1, {"do_remote_decode": True, "do_remote_prefill": False})

    def on_submit(self, node: Node, step: Step) -> None:
        """A worker starts a read as soon as it has the step, and nothing orders that after the steps in flight."""
        super().on_submit(node, step)
        metadata = step.connectors[0]
        if node.role == "prefill":
            self._held.update(metadata.reqs_to_send)
            step.transfers["finished_sending"] = sent = self._held & self._read
            self._held -= sent
            return
        for rid, asked in metadata.reqs_to_recv.items():
            mine, theirs = _by_group(asked.local_block_ids), _by_group(asked.remote.block_ids)
            pull = Pull(node.known[rid], mine, theirs, getattr(asked, "awaiting_kvs", any(mine)))
            if pull.is_awaited:
                pull.due_step, pull.fails = self.draw(pull.tracked.request, "pd")
            self._pulls.append(pull)
        for pull in [each for each in self._pulls if each.due_step <= self.now]:
            self._pulls.remove(pull)
            self._land(pull, step)

    def _land(self, pull: Pull, step: Step) -> None:
        """After a failure, the lease on the prefill node's blocks runs out at once."""
        (prefill, decode), rid, name = self.nodes, pull.tracked.rid, pull.tracked.request.id
        self._read.add(rid)
        if not pull.is_awaited:
            return
        step.transfers.setdefault("finished_recving", set()).add(rid)
        if pull.fails:
            decode.runner.memory.fill([block for group in pull.mine for block in group], UNWRITTEN)
            step.transfers.setdefault("failed_recving", set()).add(rid)
            decode.tell_in_turn(events.Moved("decode", name, "pd", False))
            return
        self.pulled.add(rid)
        mine, theirs = self._paired(pull) if any(pull.mine) else ([[]] * len(self.layout.layers),) * 2
        for layer in self.layout.layers:
            group = decode.executor.groups[layer.name]
            if mine[group] and len(mine[group]) != len(theirs[group]):
                raise TargetFault("unpaired-blocks", f"request {name} reads {theirs[group]} into {mine[group]}")
            decode.hazards.mark(mine[group], prefill.hazards.of(theirs[group]))
            arrays = (node.runner.memory.arrays[layer.name] for node in (decode, prefill))
            for target, source in zip(*arrays, strict=True) if mine[group] else ():
                target[mine[group]] = source[theirs[group]]
        full, size = decode.executor.groups[self.layout.layers[0].name], self.layout.config.block_size
        own = {block.block_id: index * size for index, block in enumerate(decode.auditor.blocks_of(rid)[full])}
        for block in mine[full]:
            if block not in own:
                raise TargetFault("stray-page", f"a block of request {name} landed where that request holds none")
            decode.tell_in_turn(events.Moved("decode", name, "pd", True, "kv", own[block], own[block] + size))

    def _paired(self, pull: Pull) -> Any:
        """The decode node lacks only the last of each group's."""
        if not hasattr(their, "NixlBaseConnectorWorker"):
            return pull.mine, [theirs[-len(mine) :] for mine, theirs in zip(pull.mine, pull.theirs, strict=True)]
        groups = self.nodes[1].executor.groups
        kinds = {
            groups[each.name]: their.MambaSpec if each.is_recurrent else their.AttentionSpec
            for each in self.layout.layers
        }
        worker = SimpleNamespace(
            _has_mamba=self.layout.config.recurrent, _group_spec_types=kinds, _physical_blocks_per_logical_kv_block=1
        )
        pair_up = their.NixlBaseConnectorWorker._apply_prefix_caching
        return pair_up(worker, pull.mine, pull.theirs, *[1] * (pair_up.__code__.co_argcount - 3))


class Prefill(Node):
    def on_ending(self, tracked: Tracked, output: Any) -> None:
        request = tracked.request
        if tracked.ending in events.COMPLETE:
            self.deployment.nodes[1].submit(request, request.max_new_tokens, deepcopy(output.kv_transfer_params))
        else:
            self.tell(events.Finished("decode", request.id, tracked.ending or "error", Hits()))


class Decode(Node):
    deployment: Pair

    def on_arrival(self, tracked: Tracked, arrived: int, position: int) -> None:
        if tracked.rid not in self.deployment.pulled:
            super().on_arrival(tracked, arrived, position)
            return
        self.deployment.pulled.remove(tracked.rid)
        tracked.route, tracked.arrived = "handoff", arrived
        tracked.pulled_tokens = arrived - tracked.matched
        self.tell(events.Received(self.role, tracked.request.id, arrived))


def _by_group(blocks: Any) -> list[list[int]]:
    """Releases that know only one group give its blocks bare."""
    return [[*blocks]] if blocks and isinstance(blocks[0], int) else [[*group] for group in blocks]
