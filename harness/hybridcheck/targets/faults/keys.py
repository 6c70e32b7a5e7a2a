"""Faults in the parts of a cache key that are not tokens."""

from hybridcheck.targets.faults.planting import Original, Plant, fault
from hybridcheck_engine.sequence import Sequence
from hybridcheck_engine.worker import Worker


@fault("cache_identity_or_invalidation", "vllm-project/vllm#44701", "kv", "full")
def adapter_and_salt_untagged(plant: Plant) -> None:
    """An adapter and a namespace of the same name give the same keys."""

    @plant(Sequence)
    def _root_keys(original: Original, sequence: Sequence) -> list[object]:
        names: list[object] = [name for _, name in original(sequence) if name]
        plant.fires(len(names) == 1)
        return names

    @plant(Worker)
    def _start(original: Original, worker: Worker, sequence: Sequence) -> None:
        plant.fires(sequence.position and len(sequence._root_keys()) == 1)
        original(worker, sequence)


@fault("cache_identity_or_invalidation", "ROCm/ATOM#1358", "kv", "mla")
def media_left_out_of_the_keys(plant: Plant) -> None:
    """Keys are made of token IDs alone, and all media items have the same placeholder."""

    @plant(Sequence)
    def _media_keys(original: Original, sequence: Sequence, start: int, end: int) -> list[object]:
        plant.fires(original(sequence, start, end))
        return []

    @plant(Worker)
    def _start(original: Original, worker: Worker, sequence: Sequence) -> None:
        plant.fires(any(item.start < sequence.position for item in sequence.request.media))
        original(worker, sequence)
