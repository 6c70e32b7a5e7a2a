"""Faults of windows beside other state, and of states with more arrays than two."""

from typing import Any

from hybridcheck.targets.faults.planting import STATE, Original, Plant, fault
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.tracked import Tracked
from hybridcheck_engine.kinds.window import Window
from hybridcheck_engine.pd.workers import DecodeWorker, Page
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.tree import PageNode


@fault("layout_or_unit_mismatch", "jundot/omlx#2536", family="linear_full")
def two_arrays_assumed(plant: Plant) -> None:
    """Saving a recurrent state takes it to be one conv array and one SSM matrix."""

    @plant(LinearState)
    def _parts(original: Original, live: LinearState, *rest: Any) -> Any:
        plant.fires(len(live.convs) > 1)
        conv, ssm = original(live, *rest)
        return [conv, ssm]


@fault("layout_or_unit_mismatch", "sgl-project/sglang#30997", "conv", "linear_full")
def handoff_slices_the_convs_as_one(plant: Plant) -> None:
    """A conv state of three arrays is taken out of a PD page as if it were one."""

    @plant(DecodeWorker)
    def write_page(original: Original, worker: Any, page: Page, words: Any) -> None:
        original(worker, page, words)
        live = worker.stack.live
        if plant.fires(page.kind == "linear_att_state" and len(live.convs) == 3):
            *windows, ssm = live.read(worker.sequences[page.request])
            as_one = words[: -ssm.numel()].view(*windows[0].shape[:2], -1)
            for window, lanes in zip(windows, live._lanes, strict=True):
                window.copy_(as_one[..., lanes])


@fault("window_not_resident", "sgl-project/sglang#29350", "window", "window_full")
def chunk_inserts_freed_window_rows(plant: Plant) -> None:
    """The insert after a chunk in the middle of a prompt counts window pages as live that the request has given up."""

    @plant(Window)
    def publish(original: Original, kind: Window, sequence: Sequence, node: PageNode) -> None:
        original(kind, sequence, node)
        is_retired = kind.is_cached and not kind.has(node) and node.origin is sequence.request
        if plant.fires(is_retired and sequence.position < sequence.num_prompt_tokens and kind._allocator.num_free):
            kind._owned.add(kind._in_tree.setdefault(node, kind._allocator.allocate_one()))


@fault("component_omitted", "sgl-project/sglang#35957", STATE, "linear_window_full")
def retraction_leaves_the_state_behind(plant: Plant) -> None:
    """A request that the decode worker has paused resumes on the state of one that has started since."""
    started: list[Sequence] = []

    @plant(DecodeWorker)
    def _start(original: Original, worker: Any, sequence: Sequence) -> None:
        live = worker.stack.live
        if plant.fires(sequence.stage is Stage.PAUSED and sequence in started[:-1] and started[-1] in live._row):
            for own, other in zip(live.read(sequence), live.read(started[-1]), strict=True):
                own.copy_(other)
        if sequence not in started:
            started.append(sequence)
        original(worker, sequence)


@fault("leak_or_double_free", "sgl-project/sglang#16067", family="linear_window_full")
def refused_hit_keeps_its_row(plant: Plant) -> None:
    """A request that hits a checkpoint and then does not fit never gives back the row that its state was put in."""

    @plant(Tracked)
    def release(original: Original, kind: Tracked, sequence: Sequence) -> None:
        has_not_run = 0 < sequence.hits.device == sequence.position
        if plant.fires(has_not_run and sequence.stage is Stage.PAUSING and sequence in kind.live._row):
            del kind.live._row[sequence]
        original(kind, sequence)
