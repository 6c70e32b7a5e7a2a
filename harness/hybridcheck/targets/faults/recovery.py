"""Faults after a flush, a failed load or a pause that priority decides."""

from typing import Any

from hybridcheck.targets.faults.planting import Original, Plant, fault
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.worker import Worker


class _WithNullPages(dict[int, int]):
    def __missing__(self, number: int) -> int:
        return 0


@fault("failed_load_treated_as_valid", "vllm-project/vllm#56733", family="linear_window_full")
def failed_load_rewinds_in_place(plant: Plant) -> None:
    """With overlap, a request whose long load has failed starts over on a window that has already skipped ahead."""

    @plant(Worker)
    def _recover(original: Original, worker: Any, sequence: Sequence) -> None:
        window, start = worker.stack.window, sequence.position
        has_skipped = window._first[sequence] * window.page_tokens > start == sequence.num_shared_tokens
        if not plant.fires(worker.config.overlap_schedule and has_skipped):
            original(worker, sequence)
            return
        window._tables[sequence] = _WithNullPages(window._tables[sequence])
        worker.cache.advance(sequence, start, 1)
        worker._start(sequence)


@fault("aliased_state_or_stale_mapping", "vllm-project/vllm#35157", family="linear_full")
def flush_keeps_the_state_index(plant: Plant) -> None:
    """A flush pauses requests without telling the runner, which looks for their state in a page that is gone."""
    last_pages: dict[Sequence, int] = {}

    @plant(Worker)
    def flush(original: Original, worker: Worker) -> None:
        running = (each for each in worker._in_stage(Stage.RUNNING) if each.position)
        last_pages.update({each: (each.position - 1) // worker.config.page_tokens for each in running})
        original(worker)

    @plant(Worker)
    def _forward(original: Original, worker: Worker, parts: dict[Sequence, Any], is_decode: bool) -> Any:
        for sequence in parts:
            pages, index = sequence.slots[:: worker.config.page_tokens], last_pages.pop(sequence, 0)
            plant.fires(index >= len(pages))
            pages.item(index)
        return original(worker, parts, is_decode)


@fault("freed_while_in_flight", "vllm-project/vllm#23713", family="full")
def victim_stays_in_the_batch(plant: Plant) -> None:
    """A decoding request that is paused for a later arrival with a better priority has already joined the batch."""
    arrivals: list[str] = []
    victims: list[Sequence] = []

    @plant(Worker)
    def submit(original: Original, worker: Worker, request: Any) -> None:
        arrivals.append(request.id)
        original(worker, request)

    @plant(Worker)
    def _victim(original: Original, worker: Worker, sequence: Sequence, running: list[Sequence]) -> Any:
        victim = original(worker, sequence, running)
        if arrivals.index(victim.id) < arrivals.index(sequence.id) and worker._is_decoding(victim):
            victims.append(victim)
        return victim

    @plant(Worker)
    def _schedule(original: Original, worker: Worker, stopped: list[Sequence]) -> Any:
        prefill, decode = original(worker, stopped)
        while plant.fires(victims):
            worker._release()
            decode[victims.pop()] = 1
        return prefill, decode
