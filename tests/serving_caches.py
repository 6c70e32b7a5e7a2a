"""Adapters with the optional methods, and public bugs planted in those methods."""

import numpy as np
from block_adapter import BlockAdapter
from msgspec.structs import replace
from serving_adapter import ServingAdapter

from hybridcheck import Pool, Reuse


class Windowed(ServingAdapter):
    """Keeps every window row, beside its KV."""

    family = "linear_window_full"

    def reset(self, *arguments):
        super().reset(*arguments)
        self.window = np.zeros_like(self.kv)

    def write_window(self, request, start, rows):
        self.window[self.cache.slots(request, start, start + len(rows))] = rows

    def read_window(self, request, start, end):
        return self.window[self.cache.slots(request, start, end)]

    def send_rows(self, request, start, end):
        return super().send_rows(request, start, end), self.read_window(request, start, end)

    def receive_rows(self, request, start, end, page):
        super().receive_rows(request, start, end, page[0])
        self.write_window(request, start, page[1])


class Rewinding(BlockAdapter):
    """What it computes again is what was there, so its blocks may stay shared."""

    def rewind_to(self, request, position):
        return position >= len(self.manager.tables[request].blocks) * self.manager.block_size // 2


class Loading(BlockAdapter):
    """Has a host tier of all whole pages that it ever computed."""

    features = frozenset({"host"})
    believes_failed_loads = False

    def reset(self, config, *sizes):
        super().reset(config, *sizes)
        self.host, self.failing, self.has_host = {}, set(), config.host_pages > 0

    def commit(self, request, tokens):
        super().commit(request, tokens)
        size, rows = self.manager.block_size, self.read(request, len(tokens))
        for index, key in enumerate(self.manager._hashes(tokens, self.manager.tables[request].salt)):
            self.host[key] = rows[index * size :][:size]

    def flush_host(self):
        self.host.clear()

    def fail_host_load(self, request):
        self.failing.add(request)

    def match(self, request, tokens, namespace):
        device, size = super().match(request, tokens, namespace), self.manager.block_size
        keys = self.manager._hashes(tokens[:-1], namespace)[device // size :]
        pages = [self.host[key] for key in keys] if self.has_host and all(key in self.host for key in keys) else []
        fails, gain = request in self.failing, len(pages) * size
        self.failing.discard(request)
        if not (gain and self.allocate(request, device + gain)):
            return Reuse(device)
        if fails:
            return Reuse(device, gain) if self.believes_failed_loads else Reuse(device, failed=gain)
        self.write(request, device, np.concatenate(pages))
        return Reuse(device, gain)


class BelievesFailedLoads(Loading):
    """As vllm-project/vllm#56733."""

    believes_failed_loads = True


class TailKeepsItsDrafts(ServingAdapter):
    """As vllm-project/vllm#57128: rejected drafts that cross a checkpoint leave their state in it."""

    def reject_drafts(self, request, count):
        states, start = self.cache.draft_states[request], len(self.committed[request])
        for index in range(len(states) - count - 1):
            if count and (start + 1 + index) % self.cache.interval == 0:
                states[index] = states[-1]
        super().reject_drafts(request, count)


class HandoffSlicesConvsAsOne(ServingAdapter):
    """As sgl-project/sglang#30997."""

    def reset(self, config, *sizes):
        super().reset(config, *sizes)
        self.convs = config.state_shapes[:-1]

    def receive_rows(self, request, start, end, page):
        if page[1] is not None and len(self.convs) == 3:
            layers, columns, _ = self.convs[0]
            widths = [4 * shape[2] for shape in self.convs]
            as_one = page[1][: layers * columns * sum(widths)]
            as_one[:] = np.concatenate(np.split(as_one.reshape(layers, columns, -1), np.cumsum(widths[:-1]), 2), None)
        super().receive_rows(request, start, end, page)


class AbortPublishesReservedPages(ServingAdapter):
    """As NVIDIA/TensorRT-LLM#15018."""

    def reset(self, *arguments):
        super().reset(*arguments)
        self.awaited = {}

    def reserve_prompt(self, request, tokens, namespace):
        self.awaited[request] = tokens
        return super().reserve_prompt(request, tokens, namespace)

    def release(self, request):
        tokens = self.awaited.pop(request, ())
        if (
            request not in self.committed
            and 0 < len(tokens) <= len(self.cache.sequences[request].blocks) * self.cache.block_size
        ):
            self.commit(request, tokens)
        super().release(request)


class KeyOmitsTheAdapter(ServingAdapter):
    """As vllm-project/vllm#44250."""

    def announce_keys(self, request, lora, media):
        super().announce_keys(request, "", media)


class Unannounced(BlockAdapter):
    features = frozenset({"lora"})


class SharesItself(ServingAdapter):
    def decode_cache(self):
        return self


class DropsSessionsItself(ServingAdapter):
    def allocate(self, request, end):
        while not (fits := super().allocate(request, end)) and self.cache.sessions:
            self.cache.let_go(next(iter(self.cache.sessions)))
        return fits

    def has_session(self, session):
        return session in self.cache.sessions


class DropsSessionsSilently(DropsSessionsItself):
    def has_session(self, session):
        return True


class ShortTurnLosesThePin(ServingAdapter):
    def pin_session(self, request, session):
        before = self.cache.sessions.get(session)
        super().pin_session(request, session)
        if self.cache.sessions[session] == before:
            self.cache.let_go(session)


class ShowsKvAsItsWindow(Windowed):
    def show_pages(self):
        for page in super().show_pages():
            yield from (page, replace(page, page_kind="swa")) if page.page_kind == "kv" else ()


class ShowsPagesBeyond(ServingAdapter):
    def show_pages(self):
        return [replace(page, start=10_000, end=10_004) for page in super().show_pages()]


class NamesNoFreeList(ServingAdapter):
    def audit(self):
        for item in super().audit():
            yield replace(item, owners=dict(enumerate(item.owners.values()))) if isinstance(item, Pool) else item


class ListsDraftsOnly(BlockAdapter):
    features = frozenset({"mtp"})
