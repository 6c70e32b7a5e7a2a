"""Faults of the `mla` family. Those that need no particular kind of state are planted here too."""

from collections import Counter
from copy import copy
from dataclasses import replace
from typing import Any

import xxhash
from torch import Tensor

from hybridcheck.targets.faults.planting import Original, Plant, fault
from hybridcheck_engine.eager_coordinator import EagerCoordinator
from hybridcheck_engine.kinds.latent import Latent
from hybridcheck_engine.pd.master import Handoff, Master
from hybridcheck_engine.pd.workers import DecodeWorker, Page, PrefillWorker
from hybridcheck_engine.sequence import Sequence, Stage
from hybridcheck_engine.tiers.hicache import HiCache
from hybridcheck_engine.tiers.host_pool import HostPage, HostPool
from hybridcheck_engine.tiers.storage import Storage


@fault("cache_identity_or_invalidation", "vllm-project/vllm#44250")
def storage_key_omits_the_namespace(plant: Plant) -> None:
    """The device and the host keep namespaces apart, and storage does not."""
    plain: dict[bytes, bytes] = {}

    @plant(Sequence)
    def _add_keys(original: Original, sequence: Sequence, limit: int) -> None:
        original(sequence, limit)
        plain.update(
            {key: xxhash.xxh3_128_digest(sequence.inputs[:end].tobytes()) for end, key in sequence.keys.items()}
        )

    @plant(Storage)
    def has(original: Original, storage: Storage, pool: HostPool, key: bytes) -> Any:
        return plant.fires(original(storage, pool, plain[key]))

    @plant(Storage)
    def dump(original: Original, storage: Storage, page: HostPage) -> None:
        original(storage, replace(page, key=plain[page.key]))

    @plant(Storage)
    def load(original: Original, storage: Storage, page: HostPage) -> None:
        original(storage, replace(page, key=plain[page.key]))


@fault("cache_identity_or_invalidation", "vllm-project/vllm#57727")
def reset_spares_the_host(plant: Plant) -> None:
    """A reset leaves the host tier as it is."""

    @plant(HostPool)
    def flush(original: Original, pool: HostPool) -> None:
        plant.fires()


@fault("cross_group_hit_disagreement", "sgl-project/sglang#31108", "kv")
def vanished_page_is_committed(plant: Plant) -> None:
    """A page that vanishes between the lookup and the read is counted as fetched."""

    @plant(HiCache)
    def _read(original: Original, tiers: HiCache, page: HostPage) -> None:
        try:
            original(tiers, page)
        except FileNotFoundError:
            plant.fires()


@fault("failed_load_treated_as_valid", "sgl-project/sglang#30233", "kv")
def failed_handoff_completes(plant: Plant) -> None:
    """When a page is lost after the prefill has ended, the decode worker is not told."""

    @plant(Master)
    def _land(original: Original, master: Master, handoff: Handoff, page: Page, ok: bool) -> None:
        original(master, handoff, page, ok)
        handoff.failed = handoff.failed and handoff.first_token is None

    @plant(DecodeWorker)
    def conclude(original: Original, worker: DecodeWorker, request_id: str, first_token: int | None) -> None:
        plant.fires("pd" in worker.sequences[request_id].request.fail)
        original(worker, request_id, first_token)


@fault("freed_while_in_flight", "sgl-project/sglang#35049", "kv")
def abort_frees_the_destination(plant: Plant) -> None:
    """On an abort, the decode worker frees the slots that pages are still on their way to."""
    gone: dict[str, Sequence] = {}

    @plant(DecodeWorker)
    def abort(original: Original, worker: DecodeWorker, request_id: str) -> None:
        original(worker, request_id)
        if (
            (sequence := worker.sequences.get(request_id))
            and sequence.stage is Stage.RECEIVING
            and sequence.num_in_flight
        ):
            gone[request_id], sequence.num_in_flight = copy(sequence), 0

    @plant(DecodeWorker)
    def write_page(original: Original, worker: DecodeWorker, page: Page, words: Tensor) -> None:
        if plant.fires(page.request in gone):
            worker._kind(page).unpack(gone[page.request], page.start, page.end, words)
        else:
            original(worker, page, words)

    @plant(DecodeWorker)
    def conclude(original: Original, worker: DecodeWorker, request_id: str, first_token: int | None) -> None:
        if request_id not in gone:
            original(worker, request_id, first_token)


@fault("freed_while_in_flight", "vllm-project/vllm#52234", "kv")
def source_released_on_a_timeout(plant: Plant) -> None:
    """The prefill worker gives up on a slow page after four steps, and the page is then read from freed slots."""
    waited: Counter[Sequence] = Counter()
    gone: dict[str, Sequence] = {}

    @plant(PrefillWorker)
    def _release(original: Original, worker: PrefillWorker) -> None:
        waited.update(sequence for sequence in worker.sequences.values() if sequence.reason == "length")
        for sequence in worker.sequences.values():
            if waited[sequence] > 4 and sequence.num_in_flight:
                gone[sequence.id], sequence.num_in_flight = copy(sequence), 0
        original(worker)

    @plant(PrefillWorker)
    def read_page(original: Original, worker: PrefillWorker, page: Page) -> Any:
        if not plant.fires(page.request in gone):
            return original(worker, page)
        worker._kind(page).pack(gone[page.request], page.start, page.end, words := worker.empty_page(page))
        return words

    @plant(PrefillWorker)
    def settle(original: Original, worker: PrefillWorker, page: Page) -> None:
        if page.request not in gone:
            original(worker, page)


@fault("freed_while_in_flight", "sgl-project/sglang#31427")
def host_page_unlocked_early(plant: Plant) -> None:
    """Host pages are unpinned when their copy to storage starts, not when it ends."""

    @plant(HiCache)
    def _move(original: Original, tiers: HiCache, request: Any, link: str, pages: list[HostPage], *rest: Any) -> None:
        if plant.fires(link == "backup"):
            rest[1](True)
            pages, rest = [*map(copy, pages)], (rest[0], lambda ok: None)
        original(tiers, request, link, pages, *rest)


@fault("freed_while_in_flight", "vllm-project/vllm#44541")
def reset_does_not_drain(plant: Plant) -> None:
    """A reset of the host tier frees pages that a copy is still writing."""

    @plant(HostPool)
    def flush(original: Original, pool: HostPool) -> None:
        pool._unpinned.update({page: None for page in pool.pages.values() if plant.fires(not page.ready)})
        original(pool)


@fault("last_token_boundary", "vllm-project/vllm#50558")
def first_token_opens_a_page(plant: Plant) -> None:
    """For a prompt of whole pages, the decode worker waits for one more, which the prefill worker does not have."""

    @plant(DecodeWorker)
    def conclude(original: Original, worker: DecodeWorker, request_id: str, first_token: int | None) -> None:
        length, page = worker.sequences[request_id].num_prompt_tokens, worker.config.page_tokens
        if not plant.fires(first_token is not None and page > 1 and length % page == 0):
            original(worker, request_id, first_token)


@fault("layout_or_unit_mismatch", "LMCache/LMCache#4463", "kv")
def stored_page_read_in_the_old_layout(plant: Plant) -> None:
    """A `page_first_direct` page that has come from storage is read as `page_first`."""

    @plant(Latent)
    def from_host(original: Original, kind: Latent, sequence: Sequence, start: int, *rest: Any) -> None:
        misread = copy(kind)
        if plant.fires(kind.host_layout == "page_first_direct" and start >= sequence.storage_start):
            misread.host_layout = "page_first"
        original(misread, sequence, start, *rest)


@fault("lock_or_tree_invariant", "sgl-project/sglang#38138")
def second_host_lock_is_lost(plant: Plant) -> None:
    """A host page that one request has pinned does not count the pin of another that shares it."""

    @plant(HostPool)
    def pin(original: Original, pool: HostPool, key: bytes, start: int, end: int, origin: str) -> Any:
        page = original(pool, key, start, end, origin)
        if page and plant.fires(page.num_pins > 1 and page.origin != origin):
            page.num_pins -= 1
        return page


@fault("lock_or_tree_invariant", "sgl-project/sglang#29471")
def resume_releases_the_old_anchor(plant: Plant) -> None:
    """A request that the decode worker has paused lets go of its old anchor once more when it resumes."""

    @plant(DecodeWorker)
    def _match(original: Original, worker: DecodeWorker, sequence: Sequence) -> None:
        if sequence.anchor and plant.fires():
            worker.cache.tree.let_go([sequence.anchor])
        original(worker, sequence)


@fault("lock_or_tree_invariant", "sgl-project/sglang#28692")
def lookup_one_short_of_a_page(plant: Plant) -> None:
    """A cached prompt of exactly one page matches its node, rounds down to nothing, and keeps the lock."""

    @plant(EagerCoordinator)
    def match(original: Original, cache: EagerCoordinator, sequence: Sequence) -> None:
        original(cache, sequence)
        node = cache.tree.nodes.get(sequence.keys.get(sequence.num_tokens, b""))
        if node and plant.fires(not node.start and node.end > 1):
            cache.tree.hold([node])


@fault("missing_transfer_fence", "sgl-project/sglang#22811", "kv")
def last_layer_not_awaited(plant: Plant) -> None:
    """When a request's copies are slow, its last layer is read before it has come from the host."""

    @plant(Latent)
    def from_host(original: Original, kind: Latent, sequence: Sequence, *rest: Any) -> None:
        before = kind.rows[-1].clone()
        original(kind, sequence, *rest)
        if plant.fires(any(sequence.request.delay.get("prefetch", ()))):
            kind.rows[-1] = before


@fault("speculative_rollback", "vllm-project/vllm#46694")
def lookahead_page_leaks(plant: Plant) -> None:
    """With speculation, a handoff whose prompt ends within the drafts of a page's end takes a page too many."""

    @plant(EagerCoordinator)
    def reserve(original: Original, cache: EagerCoordinator, sequence: Sequence) -> None:
        original(cache, sequence)
        if plant.fires(
            -sequence.num_prompt_tokens % cache.unit_tokens < cache.config.mtp_step and cache.allocator.num_free
        ):
            cache.allocator.allocate_one()


@fault("stale_slot_reuse", "vllm-project/vllm#39833")
def first_token_of_the_last_tenant(plant: Plant) -> None:
    """A request that has the decode worker to itself starts from the first token of the one before."""
    tokens: list[int] = []

    @plant(DecodeWorker)
    def conclude(original: Original, worker: DecodeWorker, request_id: str, first_token: int | None) -> None:
        tokens.extend([] if first_token is None else [first_token])
        is_stale = first_token is not None and len(tokens) > 1 and len(worker.sequences) == 1
        original(worker, request_id, tokens[-2] if plant.fires(is_stale) else first_token)


@fault("unwritten_state_published", "NVIDIA/TensorRT-LLM#15018", "kv")
def abort_publishes_reserved_pages(plant: Plant) -> None:
    """A request that is aborted between its allocation and its data puts the empty pages in the tree."""

    @plant(EagerCoordinator)
    def _publish(original: Original, cache: EagerCoordinator, sequence: Sequence) -> None:
        if plant.fires(sequence.reason == "abort" and len(sequence.slots) > sequence.position):
            cache.insert(sequence, len(sequence.slots))
        original(cache, sequence)


@fault("unwritten_state_published", "sgl-project/sglang#23346", "kv")
def pause_publishes_the_sampled_token(plant: Plant) -> None:
    """A paused request on the decode worker counts its last sampled token, which has no row, to fill a page."""

    @plant(DecodeWorker)
    def _release(original: Original, worker: Any) -> None:
        for sequence in worker._in_stage(Stage.PAUSING):
            page = worker.config.page_tokens
            if plant.fires(
                page > 1
                and sequence.num_output_tokens
                and sequence.num_tokens % page == 0
                and sequence.position + 1 == sequence.num_tokens
            ):
                worker.cache.extend(sequence, 1)
                worker.cache.insert(sequence, sequence.num_tokens)
        original(worker)
