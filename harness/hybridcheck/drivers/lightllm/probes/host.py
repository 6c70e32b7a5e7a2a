"""Follows the CPU and disk tiers, times their copies, and audits the CPU tier's pages."""

from collections import Counter, deque
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from hybridcheck.session import Probe, TargetFault, Undrivable, after, before, events, spelling
from hybridcheck.simulator import streams
from hybridcheck.simulator.transfers import Transfer
from hybridcheck.simulator.world import world
from hybridcheck_reference.config import UNWRITTEN

from ..node import Server
from ..prefixes import Prefixes
from ..requests import Served
from .steps import Steps


class Host(Probe[Server]):
    needs = ("steps",)

    def applies(self) -> bool:
        return self.node.has_host

    def attach(self) -> None:
        node, manager = self.node, self.node.host_manager
        self._client, self._module = manager.cpu_cache_client, node.ranks[0].backend.multi_level_cache_module
        self._pages = self._client.page_items.linked_items[: self._client.page_num]
        self._words = self._client.cpu_kv_cache_tensor.view(len(self._pages), -1).view(torch.int32).numpy()
        self._prefixes, self._offloads = Prefixes(), list[Any]()
        self._reads: dict[Served, list[int]] = {}  # the pages that each lookup holds while it waits for the disk
        self._queued: list[list[int]] = []  # for the disk, by offloads that are ending
        self._backups: deque[tuple[events.Request, list[int]]] = deque()
        after(node, "receive", self._on_received)
        before(manager.send_to_router, "send_pyobj", self._on_looked_up)
        before(self._module, "offload_finished_reqs_to_cpu_cache", self._on_offloading)
        after(self._module, "update_cpu_cache_task_states", self._on_offloads_checked)
        for client in (self._client, self._module.cpu_cache_client):
            after(client, "get_one_empty_page", self._poison)
        if self.config.has_storage:
            queue = self._module.cpu_cache_client.offload_page_indexes
            for name in ("add_item", "add_items"):
                _guard_capacity(queue, name)
            after(queue, "add_items", lambda values: self._queued.append(self._checked(values)))
            after(manager.disk_cache_worker, "_persist_pages_to_disk", self._on_backed_up)

    def evict(self, tier: events.Tier) -> None:
        """LightLLM has no flush, so take every page and hand it back."""
        if tier == "host":
            with self.node.host_process:
                self._client.recycle_pages(self._client.allocate_pages([*range(1, len(self._pages) + 1)], False)[0])

    def after_step(self) -> None:
        """An offload's kernel has run at once, so only its event is made late."""
        known, self._offloads = {*map(id, self._offloads)}, [*self._module.cpu_cache_handle_queue]
        for task in self._offloads:
            if id(task) not in known:
                self._owner = self.node.with_id(task.req_obj.req_id)
                with streams.Stream() as stream:
                    streams.copy("to host", lambda: tuple)
                task.sync_event = stream.record_event()
        if self._backups:
            self.node.host_process.wake_pollers()
            world.settle()

    def is_idle(self) -> bool:
        return not self._backups

    def on_transfer(self, transfer: Transfer) -> bool:
        if transfer.kind == "network":
            return False
        self.node.schedule(transfer, self._first_backup() if transfer.kind == "to disk" else self._owner.request)
        if transfer.kind == "from disk":
            tracked, read = self._owner, transfer.details
            start, end = self._reach(tracked, read.first), self._reach(tracked, len(read.pages))
            self._arrive(tracked, start)
            self._reads[tracked], read.is_ready = read.pages, lambda page: bool(self._pages[page].is_data_ready())
            moved = partial(events.Moved, self.role, tracked.name, "prefetch")
            transfer.listeners.append(lambda is_ok: self.emit(moved(is_ok, "kv", start, end)))
        return True

    def audit(self, audit: events.Audit) -> None:
        pins, holders = self._pins(), []
        for index, page in enumerate(self._pages):
            if (count := page.ref_count) != pins[index]:
                audit.tallies.append(events.Tally(f"references to host page ({index})", count, pins[index]))
            if count:
                holders.append(index)
            if not page.is_empty():
                audit.entries.append(events.Entry("host", *self._span(page), bool(page.is_data_ready())))
        owners = {"the replacement queue": self._replacement_queue(), "its holders": holders}
        audit.pools.append(events.Pool("host pages", len(self._pages), owners))
        if self.node.plan.with_contents:
            self.show_cache()

    def show_cache(self) -> None:
        for page, words in zip(self._pages, self._words.copy(), strict=True):
            if page.is_data_ready():
                name, start, end = self._span(page)
                self.node.deployment.events.append(events.Held(self.role, name, "host", "kv", start, end, words))
                self.node.deployment.events.append(
                    events.Held(self.role, name, "host", "linear_att_state", end, end, words)
                )

    def _span(self, page: Any) -> tuple[str, int, int]:
        (name, end), size = self._prefixes.of(page.hash_key, "a host page"), self.config.big_page_tokens
        return name, (end - 1) // size * size, end

    def _pins(self) -> Counter[int]:
        waiting = (each for each in self.node.requests.values() if each.shm and not (each.infer or each.is_finished))
        held = [self._reads.get(each) or each.shm.cpu_cache_match_page_indexes.get_all() for each in waiting]
        held += [task.page_indexes.tolist() for task in self._module.cpu_cache_handle_queue]
        return Counter(page for pages in (*held, *(pages for _, pages in self._backups)) for page in pages)

    def _replacement_queue(self) -> list[int]:
        items, queue = self._client.page_items, list[int]()
        page = items.head.get_next_item()
        while page is not None and page is not items.tail and len(queue) <= len(self._pages):  # it may be a ring
            queue.append(page.self_index)
            page = page.get_next_item()
        return queue

    def _first_backup(self) -> events.Request:
        if not self._backups:
            raise Undrivable("the disk worker writes pages that are not those of one offload", part="storage")
        return self._backups[0][0]

    def _reach(self, tracked: Served, num_pages: int) -> int:
        ends: list[int] = [0, *tracked.shm.token_hash_page_len_list.get_all()]
        if num_pages not in range(len(ends)):
            raise TargetFault("host-pages", f"{num_pages} pages are found for a prompt that has {len(ends) - 1}")
        return ends[num_pages]

    def _arrive(self, tracked: Served, host_tokens: int) -> None:
        if tracked.host_tokens is None:
            tracked.host_tokens = host_tokens
            self.emit(events.Arrived(self.role, tracked.name, host_tokens))

    def _checked(self, pages: list[int]) -> list[int]:
        if not all(page in range(len(self._pages)) for page in pages):
            raise TargetFault("host-pages", f"the CPU tier has {len(self._pages)} pages, and is asked for {pages}")
        return list(pages)

    def _poison(self, result: int | None) -> None:
        if result is not None:
            self._words[self._checked([result])] = UNWRITTEN

    def _on_received(self, tracked: Served) -> None:
        self._owner, shm = tracked, tracked.shm
        for key, end in zip(shm.token_hash_list.get_all(), shm.token_hash_page_len_list.get_all(), strict=False):
            self._prefixes.setdefault(key, (tracked.name, end))

    def _on_looked_up(self, obj: Any) -> None:
        self._reads.pop(tracked := self.node.with_id(obj.group_req_id), None)
        self._arrive(tracked, self._reach(tracked, len(tracked.shm.cpu_cache_match_page_indexes.get_all())))

    def _on_offloading(self, finished_reqs: list[Any]) -> None:
        for infer in finished_reqs:
            self.node.needed(Steps).retire(self.node.with_id(infer.req_id))

    def _on_offloads_checked(self) -> None:
        pending = {*map(id, self._module.cpu_cache_handle_queue)}
        ended = [task for task in self._offloads if id(task) not in pending]
        self._offloads, owners = [task for task in self._offloads if id(task) in pending], []
        for task in ended:
            request = self.node.with_id(task.req_obj.req_id).request
            if not (pages := self._checked([page for page in task.page_indexes.tolist() if page != -1])):
                continue
            for page, was_ready in zip(pages, task.page_readies.tolist(), strict=False):
                if self.node.plan.with_pages and not was_ready:
                    end = self._span(self._pages[page])[2]
                    self.emit(events.Stored(self.role, request.id, "host", end, self._words[page].tobytes()))
            self.emit(events.Moved(self.role, request.id, "offload", True))
            owners.append((request, pages, len(task.page_indexes)))
        # A full pool may leave two requests with the same pages, of which only the longer must be on the disk.
        owners.sort(key=lambda owner: -owner[2])
        for pages in self._queued:
            if not (owner := next((owner for owner in owners if owner[1] == pages), None)):
                raise Undrivable("it queues pages for the disk that are not those of one offload", part="storage")
            owners.remove(owner)
            self._backups.append((owner[0], pages))
        self._queued.clear()

    def _on_backed_up(self) -> None:
        request, pages = self._first_backup(), self._backups.popleft()[1]
        places = {page: place for place, page in enumerate(self._replacement_queue())}
        order = tuple(np.argsort([places.get(page, -1) for page in pages], kind="stable").tolist())
        self.emit(events.Moved(self.role, request.id, "backup", request.fail.get("backup") != 0, order=order))


def _guard_capacity(queue: Any, name: str) -> None:
    """An overflow would show as one of several errors, or as a hang, since the count is kept just past the end."""
    add = getattr(queue, name := spelling(queue, name))

    def passed_on(values: Any, *arguments: object, **keywords: object) -> Any:
        size = int(queue.size())
        if size + np.size(values) <= queue.capacity:
            return add(values, *arguments, **keywords)
        with suppress(ValueError, IndexError):
            refusal = add(values, *arguments, **keywords)
            if queue.size() == size and refusal is not None:
                return refusal
        raise TargetFault("disk-queue-overflow", f"the queue for the disk overflows its {queue.capacity} entries")

    setattr(queue, name, passed_on)


PROBE = Host
