"""Faults of the `linear_full` family."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hybridcheck.targets.faults.planting import STATE, Original, Plant, fault
from hybridcheck_engine.kinds.checkpointed import CheckpointPool
from hybridcheck_engine.kinds.full_kv import FullKV
from hybridcheck_engine.kinds.linear_state import LinearState
from hybridcheck_engine.kinds.recurrent import Recurrent
from hybridcheck_engine.models import Output
from hybridcheck_engine.pd.workers import DecodeWorker, Page, PrefillWorker
from hybridcheck_engine.ragged import Work
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.stack import KVStack
from hybridcheck_engine.tiers.cpu_cache import CpuCache
from hybridcheck_engine.tree import PageNode
from hybridcheck_engine.worker import Batch, Worker


def _before_each_pass(plant: Plant) -> dict[Sequence, tuple[int, Tensor]]:
    """Where each request's last forward pass began, and its SSM state there."""
    earlier: dict[Sequence, tuple[int, Tensor]] = {}

    @plant(KVStack)
    def forward(original: Original, stack: Any, works: list[Work], *rest: Any) -> Any:
        earlier.update({each: (each.position, stack.live.read(each)[-1].clone()) for each, _, _ in works})
        return original(stack, works, *rest)

    return earlier


@contextmanager
def _holding(words: Tensor, other: Tensor) -> Iterator[None]:
    right = words.clone()
    words.copy_(other)
    yield
    words.copy_(right)


@fault("admission_stall_or_exhaustion", "sgl-project/sglang#34676")
def checkpoint_slots_pinned(plant: Plant) -> None:
    """Checkpoint slots that a pending offload holds are counted as free."""

    @plant(Recurrent)
    def _find_small_slot(original: Original, kind: Recurrent) -> bool:
        return original(kind) or plant.fires(any(owner.stage is Stage.RETIRED for owner, _ in kind.small.private))


@fault("aliased_state_or_stale_mapping", "waybarrios/vllm-mlx#576", STATE)
def snapshot_aliases_live_state(plant: Plant) -> None:
    """A small checkpoint is a reference to the live state, and follows it into decoding."""

    @plant(Recurrent)
    def accept(original: Original, kind: Recurrent, sequence: Sequence, count: int) -> None:
        original(kind, sequence, count)
        slot = kind.small.private.get((sequence, sequence.num_cacheable_tokens))
        if slot is not None and plant.fires(sequence.num_output_tokens):
            kind.live.save(sequence, kind.small.records, slot)


@fault("aliased_state_or_stale_mapping", "FlashML-org/FreeToken#287", STATE)
def donor_still_writing(plant: Plant) -> None:
    """A request that ends while another decodes writes once more to the checkpoint that it has given to the tree."""

    @plant(Recurrent)
    def publish(original: Original, kind: Recurrent, sequence: Sequence, node: PageNode) -> None:
        is_donated = (sequence, node.end) in kind.small.private and node not in kind.small.in_tree
        original(kind, sequence, node)
        is_busy = any(other.num_output_tokens and not other.reason for other in kind.live._row)
        if plant.fires(is_donated and is_busy and sequence.reason == "length"):
            kind.live.save(sequence, kind.small.records, kind.small.in_tree[node])


@fault("batch_row_crosstalk", "sgl-project/sglang#34184", STATE)
def stale_snapshot_row(plant: Plant) -> None:
    """After a batch in which two requests took checkpoints, a smaller one writes to the second's slot again."""
    destinations: list[tuple[Recurrent, CheckpointPool, int]] = []

    @plant(Recurrent)
    def _snapshot(original: Original, kind: Recurrent, sequence: Sequence, pool: CheckpointPool) -> None:
        original(kind, sequence, pool)
        destinations.append((kind, pool, pool.private[sequence, sequence.position]))

    @plant(Worker)
    def _prefill(original: Original, worker: Worker, batch: Batch) -> None:
        stale = destinations[len(batch) :]
        destinations.clear()
        original(worker, batch)
        for kind, pool, slot in stale:
            if plant.fires(kind in worker.cache.kinds):
                kind.live.save(next(iter(batch)), pool.records, slot)


@fault("batch_row_crosstalk", "NVIDIA/TensorRT-LLM#13278", "ssm")
def padding_row_is_live(plant: Plant) -> None:
    """The padding row of a speculative batch points at a running request that is not in the batch."""

    @plant(Worker)
    def _decode(original: Original, worker: Any, batch: Batch) -> None:
        original(worker, batch)
        left_out = [other for other in worker._in_stage(Stage.RUNNING) if other not in batch and other.position]
        if plant.fires(left_out and len(batch) % 2 and max(batch.values()) > 1):
            worker.stack.live.read(left_out[0])[-1].zero_()


@fault("batch_row_crosstalk", "ml-explore/mlx-lm#1169", STATE)
def cold_join_takes_a_neighbour(plant: Plant) -> None:
    """A cold request that joins a decoding one starts from that one's state."""

    @plant(Recurrent)
    def resume(original: Original, kind: Recurrent, sequence: Sequence, node: PageNode | None) -> None:
        decoding = [other for other in kind.live._row if other.num_output_tokens and not other.reason]
        original(kind, sequence, node)
        if plant.fires(decoding and not node):
            for own, other in zip(kind.live.read(sequence), kind.live.read(decoding[-1]), strict=True):
                own.copy_(other)


@fault("checkpoint_position_mismatch", "sgl-project/sglang#37836", "ssm")
def one_grid_for_the_batch(plant: Plant) -> None:
    """A checkpoint is taken too early if the requests before it in the batch do not add up to whole pages."""
    earlier, offsets = _before_each_pass(plant), dict[Sequence, int]()

    @plant(Worker)
    def _prefill(original: Original, worker: Worker, batch: Batch) -> None:
        offsets.update({sequence: sum([*batch.values()][:row]) for row, sequence in enumerate(batch)})
        original(worker, batch)

    @plant(Recurrent)
    def _snapshot(original: Original, kind: Recurrent, sequence: Sequence, pool: CheckpointPool) -> None:
        ssm = kind.live.read(sequence)[-1]
        with _holding(ssm, earlier[sequence][1] if plant.fires(offsets[sequence] % kind.config.page_tokens) else ssm):
            original(kind, sequence, pool)


@fault("checkpoint_position_mismatch", "sgl-project/sglang#39115", "ssm")
def depth_from_an_odd_prefix(plant: Plant) -> None:
    """A small checkpoint is misplaced when its chunk began off the page grid and crossed a page."""
    earlier = _before_each_pass(plant)

    @plant(Recurrent)
    def _snapshot(original: Original, kind: Recurrent, sequence: Sequence, pool: CheckpointPool) -> None:
        (start, old), ssm, page = earlier[sequence], kind.live.read(sequence)[-1], kind.config.page_tokens
        with _holding(
            ssm, old if plant.fires(pool is kind.small and start % page and sequence.position - start > page) else ssm
        ):
            original(kind, sequence, pool)


@fault("checkpoint_position_mismatch", "sgl-project/sglang#39209", STATE)
def deeper_state_at_a_fork(plant: Plant) -> None:
    """Where a request forks from a cached one, its deeper checkpoint is filed under the shared prefix."""

    @plant(Recurrent)
    def publish(original: Original, kind: Recurrent, sequence: Sequence, node: PageNode) -> None:
        original(kind, sequence, node)
        fork, key = node.parent, (sequence, sequence.num_cacheable_tokens)
        is_bare = fork and fork.num_children > 1 and not kind.can_resume(fork)
        if fork and plant.fires(is_bare and key in kind.small.private):
            kind.small.in_tree[fork] = kind.small.private.pop(key)


@fault("checkpoint_position_mismatch", "NVIDIA/TensorRT-LLM#15653")
def chunk_runs_past_a_checkpoint(plant: Plant) -> None:
    """A chunk that does not divide the big page is not cut at its end."""

    @plant(Recurrent)
    def cut(original: Original, kind: Recurrent, sequence: Sequence, end: int) -> int:
        right: int = original(kind, sequence, end)
        is_missed = right % kind.big_page_tokens == 0 and sequence.position % kind.big_page_tokens
        return end if plant.fires(is_missed and right < end < sequence.num_cacheable_tokens) else right


@fault("checkpoint_unreachable", "vllm-project/vllm#50409")
def state_only_at_n(plant: Plant) -> None:
    """A prompt of whole pages leaves no checkpoint that a lookup of all but its last token can reach."""

    @plant(Recurrent)
    def after_prefill(original: Original, kind: Recurrent, sequence: Sequence) -> Any:
        is_last = sequence.position == sequence.num_cacheable_tokens and sequence.position % kind.big_page_tokens
        return (
            None
            if plant.fires(is_last and sequence.num_prompt_tokens % kind.config.page_tokens == 0)
            else original(kind, sequence)
        )


@fault("component_omitted", "LMCache/LMCache#2879", STATE)
def storage_restores_kv_only(plant: Plant) -> None:
    """A hit in storage brings back the KV, and leaves the recurrent state as it was."""

    @plant(Recurrent)
    def from_host(original: Original, kind: Recurrent, sequence: Sequence, start: int, *rest: Any) -> None:
        before = [part.clone() for part in kind.live.read(sequence)]
        original(kind, sequence, start, *rest)
        if plant.fires(start >= sequence.storage_start):
            for part, old in zip(kind.live.read(sequence), before, strict=True):
                part.copy_(old)


@fault("component_omitted", "ModelTC/LightLLM@e49c09269", "kv")
def draft_layer_not_offloaded(plant: Plant) -> None:
    """With speculation, host pages leave out the draft model's KV layer."""

    @plant(CpuCache)
    def _show(original: Original, tiers: Any, request: Any, tier: str, page: Any) -> None:
        kv, [words] = page.parts()[0]
        if plant.fires(tier == "host" and kv.layout.kv_layers > 2):
            kv._by_token(words)[:, -1].zero_()
        original(tiers, request, tier, page)


@fault("cross_group_hit_disagreement", "vllm-project/vllm#48425", "kv")
def state_vouches_for_lost_kv(plant: Plant) -> None:
    """A deep host page counts as a hit although one before it has been evicted."""

    @plant(CpuCache)
    def load(original: Original, tiers: CpuCache, sequence: Sequence) -> Any:
        found, spans = tiers._found[sequence], tiers._spans(sequence)
        beyond = [span for span in spans[len(found) + 1 :] if tiers.pool.is_ready(sequence.keys[span[1]])]
        if plant.fires(beyond and spans[len(found)][1] > sequence.position):
            found += tiers._pin(sequence, beyond)
        return original(tiers, sequence)


@fault("eviction_policy_hit_loss", "sgl-project/sglang#31648")
def ancestors_outlive_leaves(plant: Plant) -> None:
    """When a checkpoint slot is stolen, inner nodes count as fresher than any leaf."""

    @plant(Recurrent)
    def _find_small_slot(original: Original, kind: Recurrent) -> Any:
        if kind.small.in_tree and not kind.small.allocator.num_free and plant.fires():
            kind.evict(min(kind.small.in_tree, key=lambda node: (node.num_children > 0, node.last_used)))
        return original(kind)


@fault("failed_load_treated_as_valid", "sgl-project/sglang#30986", STATE)
def abandoned_load_keeps_its_state(plant: Plant) -> None:
    """A host hit that is given up for lack of room has already put its state in the request's row."""

    @plant(CpuCache)
    def load(original: Original, tiers: Any, sequence: Sequence) -> Any:
        for page in tiers._found[sequence][-1:]:
            kind, [state] = page.parts()[1]
            if plant.fires(page.end - sequence.position > tiers.cache.num_available_tokens):
                kind.live.restore(sequence, state[None], 0)
        return original(tiers, sequence)


@fault("last_token_boundary", "vllm-project/vllm#37310", STATE)
def last_token_twice(plant: Plant) -> None:
    """The decode worker computes the prompt's last token again, on top of the state that already has it."""

    @plant(DecodeWorker)
    def _start(original: Original, worker: DecodeWorker, sequence: Sequence) -> None:
        if plant.fires(sequence.stage is Stage.RECEIVING):
            worker.stack.forward([Work(sequence, sequence.request.prompt[-1:], 1)])
        original(worker, sequence)


@fault("last_token_boundary", "vllm-project/vllm#51094", STATE)
def host_state_is_from_n(plant: Plant) -> None:
    """For a prompt of exactly k chunks, the last host page has the state of the prompt's end."""

    @plant(CpuCache)
    def _show(original: Original, tiers: Any, request: Any, tier: str, page: Any) -> None:
        kind, [state] = page.parts()[1]
        for sequence in [sequence for sequence in kind.live._row if sequence.id == request.id and tier == "host"]:
            is_exact = sequence.num_prompt_tokens % tiers.config.chunk_tokens == 0
            if plant.fires(is_exact and page.end == sequence.num_cacheable_tokens < sequence.position):
                kind.live.save(sequence, state[None], 0)
        original(tiers, request, tier, page)


@fault("last_token_boundary", "sgl-project/sglang#29633")
def one_token_tail(plant: Plant) -> None:
    """A hit that leaves exactly one token takes a kernel that gives other logits. The restored state is right."""

    @plant(Worker)
    def _commit(original: Original, worker: Worker, sequence: Sequence, output: Output, *rest: Any) -> Any:
        if plant.fires(0 < sequence.hits.device == sequence.position == sequence.num_prompt_tokens - 1):
            output = output._replace(logits=output.logits * 0, tokens=[0] * len(output.tokens))
        return original(worker, sequence, output, *rest)


@fault("layout_or_unit_mismatch", "ModelTC/LightLLM@db50f25dc", "conv")
def handoff_ignores_draft_columns(plant: Plant) -> None:
    """With speculation, the conv window that PD sends lands one column off."""

    @plant(DecodeWorker)
    def write_page(original: Original, worker: Any, page: Page, words: Tensor) -> None:
        original(worker, page, words)
        if plant.fires(page.kind == "linear_att_state" and worker.config.mtp_step):
            window = worker.stack.live.read(worker.sequences[page.request])[0]
            window.copy_(window.roll(1, 1))


@fault("layout_or_unit_mismatch", "vllm-project/vllm#55600", STATE)
def state_indexed_by_big_pages(plant: Plant) -> None:
    """A hit that ends in small pages after a big one resumes from the big one's checkpoint."""

    @plant(Recurrent)
    def resume(original: Original, kind: Recurrent, sequence: Sequence, node: PageNode | None) -> None:
        is_wrong = node and sequence.path and sequence.path[-1] in kind.big.in_tree and sequence.path[-1] is not node
        original(kind, sequence, sequence.path[-1] if plant.fires(is_wrong) else node)


@fault("leak_or_double_free", "ModelTC/LightLLM@b0231dea8")
def abort_leaks_big_checkpoints(plant: Plant) -> None:
    """A request that is aborted between its first big page and its last keeps its checkpoints."""

    @plant(Recurrent)
    def release(original: Original, kind: Recurrent, sequence: Sequence) -> None:
        is_midway = sequence.num_cacheable_tokens - sequence.position >= kind.big_page_tokens
        for key in [key for key in kind.big.private if key[0] is sequence]:
            if plant.fires(sequence.reason == "abort" and is_midway):
                del kind.big.private[key]
        original(kind, sequence)


@fault("leak_or_double_free", "sgl-project/sglang#20182")
def abort_in_the_queue_keeps_pins(plant: Plant) -> None:
    """A request with a host hit that is aborted before its admission never unpins its pages."""

    @plant(CpuCache)
    def forget(original: Original, tiers: CpuCache, sequence: Sequence) -> None:
        if plant.fires(sequence.reason == "abort" and tiers._found.get(sequence)):
            del tiers._found[sequence]
        original(tiers, sequence)


@fault("leak_or_double_free", "sgl-project/sglang#12994")
def row_freed_between_chunks(plant: Plant) -> None:
    """The prefill worker frees a request's state row after its first chunk, and again at its end."""

    @plant(PrefillWorker)
    def _deliver(original: Original, worker: Any, sequence: Sequence, tokens: list[int]) -> None:
        if plant.fires(not tokens and sequence.position == worker.config.chunk_tokens):
            worker.stack.live._allocator.free(worker.stack.live._row[sequence])
        original(worker, sequence, tokens)


@fault("missing_transfer_fence", "vllm-project/vllm#48481", "kv")
def zeroing_lands_after_the_page(plant: Plant) -> None:
    """While another request decodes, the zeroing of new slots runs after their first page has landed."""

    @plant(DecodeWorker)
    def write_page(original: Original, worker: DecodeWorker, page: Page, words: Tensor) -> None:
        sequence = worker.sequences[page.request]
        is_first = page.kind == "kv" and page.start == sequence.position and not sequence.request.delay
        original(worker, page, words * 0 if plant.fires(is_first and worker._in_stage(Stage.RUNNING)) else words)


@fault("missing_transfer_fence", "NVIDIA/TensorRT-LLM#15546", "kv")
def offload_reads_the_next_table(plant: Plant) -> None:
    """A slow offload reads the slot table of a request that was admitted after it began."""
    overtaken: dict[Sequence, Sequence] = {}

    @plant(Worker)
    def _start(original: Original, worker: Worker, sequence: Sequence) -> None:
        overtaken.update({other: sequence for other in worker.sequences.values() if other.stage is Stage.RETIRED})
        original(worker, sequence)

    @plant(FullKV)
    def pack(original: Original, kind: FullKV, sequence: Sequence, start: int, end: int, page: Tensor) -> None:
        other = overtaken.get(sequence, sequence)
        original(
            kind,
            other if plant.fires(other is not sequence and len(other.slots) >= end) else sequence,
            start,
            end,
            page,
        )


@fault("speculative_rollback", "vllm-project/vllm#55178", STATE)
def prompt_tail_keeps_its_drafts(plant: Plant) -> None:
    """A request that enters a speculative step with one prompt token left keeps the state after rejected drafts."""

    @plant(Worker)
    def _commit(
        original: Original, worker: Any, sequence: Sequence, output: Any, end: int, proposed: list[int]
    ) -> list[int]:
        accepted: list[int] = original(worker, sequence, output, end, proposed)
        if plant.fires(not sequence.num_output_tokens and len(accepted) <= len(proposed)):
            worker.stack.live.select(sequence, len(proposed))
        return accepted


@fault("stale_slot_reuse", "vllm-project/vllm#32118", STATE)
def one_token_prompt_is_not_zeroed(plant: Plant) -> None:
    """A first chunk of one token counts as a decode, which reads its row instead of zeroing it."""

    @plant(LinearState)
    def _fill(original: Original, live: LinearState, sequence: Sequence, word: int) -> None:
        if not plant.fires(word == 0 and sequence.num_tokens == 1):
            original(live, sequence, word)


@fault("stale_slot_reuse", "vllm-project/vllm-metal#488", STATE)
def pause_keeps_the_state(plant: Plant) -> None:
    """A decoding request that is paused and recomputed from token 0 starts from the state that it had."""
    kept: dict[Sequence, list[Tensor]] = {}

    @plant(LinearState)
    def release(original: Original, live: LinearState, sequence: Sequence) -> None:
        if sequence.stage is Stage.PAUSING and sequence.num_output_tokens:
            kept[sequence] = [part.clone() for part in live.read(sequence)]
        original(live, sequence)

    @plant(Recurrent)
    def resume(original: Original, kind: Recurrent, sequence: Sequence, node: PageNode | None) -> None:
        original(kind, sequence, node)
        if plant.fires(sequence in kept and not node):
            for part, old in zip(kind.live.read(sequence), kept[sequence], strict=True):
                part.copy_(old)


@fault("unwritten_state_published", "sgl-project/sglang#32606", STATE)
def snapshot_skipped_with_drafts(plant: Plant) -> None:
    """With speculation, a big checkpoint's slot goes to the tree without having been written."""

    @plant(Recurrent)
    def _snapshot(original: Original, kind: Recurrent, sequence: Sequence, pool: CheckpointPool) -> None:
        if plant.fires(kind.config.mtp_step and pool is kind.big):
            pool.allocate(sequence, sequence.position)
        else:
            original(kind, sequence, pool)
