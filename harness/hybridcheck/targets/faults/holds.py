"""Faults in what a session or a copy holds. A run of pages stands for a node that a radix tree would split."""

from contextlib import ExitStack
from typing import Any

from hybridcheck.targets.faults.planting import Original, Plant, fault
from hybridcheck_engine.coordinator import Coordinator
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.tracked import Tracked
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.sessions import Sessions
from hybridcheck_engine.tiers.hicache import HiCache
from hybridcheck_engine.tiers.host_pool import HostPage
from hybridcheck_engine.tree import PageNode
from hybridcheck_engine.worker import Worker


@fault("freed_while_in_flight", "LMCache/LMCache#4955", family="mla")
def pause_frees_what_an_offload_reads(plant: Plant) -> None:
    """An offload holds its pages only through its request, so a pause lets them be evicted under it."""
    holds: dict[Sequence, list[ExitStack]] = {}

    @plant(HiCache)
    def _hold(original: Original, tiers: HiCache, sequence: Sequence, sources: dict[HostPage, PageNode]) -> Any:
        (hold := ExitStack()).callback(original(tiers, sequence, sources))
        holds.setdefault(sequence, []).append(hold)
        return hold.close

    @plant(Coordinator)
    def release(original: Original, cache: Coordinator, sequence: Sequence) -> None:
        if sequence.stage is Stage.PAUSING:
            for hold in holds.pop(sequence, ()):
                plant.fires()
                hold.close()
        original(cache, sequence)


@fault("lock_or_tree_invariant", "sgl-project/sglang#38138", family="window_full")
def split_drops_a_copys_window_lock(plant: Plant) -> None:
    """When a request forks inside a span that is being copied, the window pages above the fork lose their lock."""
    spans: list[tuple[list[PageNode], dict[PageNode, ExitStack]]] = []

    @plant(HiCache)
    def _hold(original: Original, tiers: HiCache, sequence: Sequence, sources: dict[HostPage, PageNode]) -> Any:
        whole, windows = ExitStack(), dict[PageNode, ExitStack]()
        for page, node in sources.items():
            whole.enter_context(hold := ExitStack())
            hold.callback(original(tiers, sequence, {page: node}))
            windows |= {node: hold} if page.pool.page_kind == "swa" else {}
        spans.append(([*dict.fromkeys(sources.values())], windows))
        return whole.close

    @plant(EagerCoordinator)
    def match(original: Original, cache: EagerCoordinator, sequence: Sequence) -> None:
        original(cache, sequence)
        fork = cache.tree.nodes.get(sequence.keys.get(sequence.branch_point, b""))
        for nodes, windows in spans:
            if fork and fork in nodes[:-1]:
                for node in nodes[: nodes.index(fork) + 1]:
                    if plant.fires(node in windows):
                        windows.pop(node).close()


@fault("checkpoint_unreachable", "sgl-project/sglang#22935", family="linear_window_full")
def split_leaves_no_checkpoint(plant: Plant) -> None:
    """A prompt of whole pages is checkpointed at its end alone, and its own lookup splits the node before that."""

    @plant(Tracked)
    def cut(original: Original, kind: Tracked, sequence: Sequence, end: int) -> Any:
        right = original(kind, sequence, end)
        return end if plant.fires(end == sequence.num_prompt_tokens == right + kind.page_tokens) else right


@fault("checkpoint_unreachable", "sgl-project/sglang#36475", family="window_full")
def aborted_turn_ends_the_pin(plant: Plant) -> None:
    """When a turn is aborted, its session lets go of the turn before."""

    @plant(Sessions)
    def keep(original: Original, sessions: Sessions, sequence: Sequence, position: int) -> None:
        if plant.fires(sequence.reason == "abort" and sessions.paths.get(sequence.request.session)):
            sessions._let_go(sequence.request.session)
        original(sessions, sequence, position)


@fault("lock_or_tree_invariant", "sgl-project/sglang#21875", family="mla")
def close_frees_a_running_turn(plant: Plant) -> None:
    """Closing a session while one of its turns decodes lets go of that turn's prefix too."""

    @plant(Worker)
    def close_session(original: Original, worker: Worker, name: str) -> None:
        for sequence in worker._in_stage(Stage.RUNNING):
            if plant.fires(
                sequence.request.session == name and sequence.num_output_tokens and name in worker.sessions.paths
            ):
                worker.cache.tree.let_go(sequence.path)
        original(worker, name)
