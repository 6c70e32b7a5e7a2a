"""Faults that need a step in flight."""

from typing import Any

from hybridcheck.targets.faults.planting import STATE, Original, Plant, fault
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.pd.workers import DecodeWorker
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.worker import Worker


@fault("unwritten_state_published", "vllm-project/vllm#56525", STATE, "linear_window_full")
def retry_hits_a_planned_chunk(plant: Plant) -> None:
    """A prompt that is sent again just after its abort hits the checkpoint of a chunk that was still in flight."""
    unwritten: set[Sequence] = set()

    @plant(Worker)
    def _admit(original: Original, worker: Worker) -> None:
        for sequence, need in worker._in_flight[0].items():
            key = sequence.keys.get(end := sequence.position + need)
            is_wanted = any(
                each.keys.get(end) == key and end < each.num_tokens for each in worker._in_stage(Stage.WAITING)
            )
            if key and sequence.reason == "abort" and is_wanted:
                unwritten.add(sequence)
        if unwritten:
            worker._land()
            unwritten.clear()
        original(worker)

    @plant(LinearState)
    def save(original: Original, live: LinearState, sequence: Sequence, *rest: Any) -> None:
        if not plant.fires(sequence in unwritten):
            original(live, sequence, *rest)


@fault("freed_while_in_flight", "vllm-project/vllm#45357", family="linear_full")
def stop_frees_a_step_in_flight(plant: Plant) -> None:
    """On the decode worker, a request that has stopped leaves before its extra step has run."""

    @plant(DecodeWorker)
    def _release(original: Original, worker: DecodeWorker) -> None:
        for sequence in list(batch := worker._in_flight[1]):
            if plant.fires(sequence.reason == "stop"):
                del batch[sequence]
                sequence.num_in_flight -= 1
        original(worker)
