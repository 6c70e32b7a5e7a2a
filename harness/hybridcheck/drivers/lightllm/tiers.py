"""LightLLM's CPU and disk tiers: their own process is started here, and their copies are timed by the schedule."""

from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from hybridcheck.core.errors import TargetFault, Undrivable
from hybridcheck.drivers.lightllm.node import Node
from hybridcheck.drivers.lightllm.requests import Requests, Tracked
from hybridcheck.session.hooks import after, before
from hybridcheck.session.names import spelling
from hybridcheck.simulator.concurrency import Queue
from hybridcheck.simulator.cpu_torch import TimedEvent
from hybridcheck.simulator.threads import Process, world
from hybridcheck_engine.transfers import Transfers
from hybridcheck_reference import events
from hybridcheck_reference.config import UNWRITTEN
from hybridcheck_reference.events import Event, Request, Role


class Tiers:
    def __init__(
        self, node: Node, role: Role, requests: Requests, tell: Callable[[Event], None], with_pages: bool
    ) -> None:
        self._node, self._role, self._requests, self._tell, self._with_pages = node, role, requests, tell, with_pages
        self.records: dict[int, bytes | None] = {}
        self._transfers, self._inbox = Transfers(), deque[Any]()
        self._looking_up: Tracked | None = None
        self._offloads: list[Any] = []
        self._reads: dict[int, list[int]] = {}  # the pages that each request's lookup holds while it waits for the disk
        self._queued: list[list[int]] = []  # for the disk, by offloads that are ending
        self._backups: deque[tuple[Request, list[int]]] = deque()
        self._process = Process(dict(node.process.environ), node.process)
        self._process.callbacks |= {"inbox": self._inbox, "send": self._pass_on, "disk": self}
        with self._process:
            self._manager = node.their.MultiLevelKVCacheManager(node.their.get_env_start_args())
            world.spawn(self._manager.recv_loop)
        self.client = self._manager.cpu_cache_client
        self.pages = self.client.page_items.linked_items[: self.client.page_num]
        self.words = self.client.cpu_kv_cache_tensor.view(len(self.pages), -1).view(torch.int32).numpy()

    def watch(self, retire: Callable[..., None]) -> None:
        """Once the ranks have started."""
        self._module = self._node.ranks[0].backend.multi_level_cache_module
        before(self._module, "offload_finished_reqs_to_cpu_cache", retire)
        after(self._module, "update_cpu_cache_task_states", self._on_offloads_checked)
        for client in (self.client, self._module.cpu_cache_client):
            after(client, "get_one_empty_page", self._poison)
        if self._node.config.has_storage:
            queue = self._module.cpu_cache_client.offload_page_indexes
            for name in ("add_item", "add_items"):
                _guard_capacity(queue, name)
            after(queue, "add_items", lambda _, pages, *__: self._queued.append(self._checked(pages)))
            after(self._manager.disk_cache_worker, "_persist_pages_to_disk", self._on_backed_up)

    def look_up(self, tracked: Tracked, message: object) -> None:
        self._looking_up = tracked
        self._inbox.append(message)
        self._process.stir()
        world.settle()

    def step(self) -> None:
        self._transfers.step()

    def after_pass(self) -> None:
        self._offloads = list(self._module.cpu_cache_handle_queue)
        for task in self._offloads:
            if isinstance(task.sync_event, TimedEvent):
                task.sync_event.steps_left -= 1
            else:
                delays = self._requests[task.req_obj.req_id].request.delay.get("offload") or (0,)
                task.sync_event = TimedEvent(delays[0])
        if self._backups:
            self._process.stir()
            world.settle()

    def is_idle(self) -> bool:
        return not self._backups

    def is_copying(self) -> bool:
        return bool(self._transfers.in_flight or self._offloads)

    def flush(self) -> None:
        """LightLLM has no flush, so take every page and hand it back."""
        with self._process:
            self.client.recycle_pages(self.client.allocate_pages(list(range(1, len(self.pages) + 1)), False)[0])

    def pins(self) -> Counter[int]:
        waiting = (each for each in self._requests.values() if each.shm and not (each.infer or each.is_finished))
        held = [self._reads.get(each.number) or self._found(each) for each in waiting]
        held += [task.page_indexes.tolist() for task in self._module.cpu_cache_handle_queue]
        return Counter(page for pages in (*held, *(pages for _, pages in self._backups)) for page in pages)

    def replacement_queue(self) -> list[int]:
        items, queue = self.client.page_items, list[int]()
        page = items.head.get_next_item()
        while page is not None and page is not items.tail and len(queue) <= len(self.pages):  # it may be a ring
            queue.append(page.self_index)
            page = page.get_next_item()
        return queue

    def is_ready(self, page: int) -> bool:
        return bool(self.pages[page].is_data_ready())

    def start_read(self, pages: list[int], first: int, read: Callable[[bool], bool]) -> None:
        tracked = self._looking_up
        assert tracked
        start, end = self._reach(tracked, first), self._reach(tracked, len(pages))
        self._arrive(tracked, start)
        self._reads[tracked.number] = pages

        def land(ok: bool) -> None:
            self._tell(events.Moved(self._role, tracked.request.id, "prefetch", read(ok), "kv", start, end))
            world.settle()

        self._transfers.start(tracked.request, "prefetch", land)

    def await_write(self) -> bool:
        verdict = Queue()

        def land(ok: bool) -> None:
            verdict.put(ok)
            world.settle()

        self._transfers.start(self._first_backup(), "backup", land)
        return bool(verdict.get())

    def _first_backup(self) -> Request:
        if not self._backups:
            raise Undrivable("the disk worker writes pages that are not those of one offload", part="storage")
        return self._backups[0][0]

    def _found(self, tracked: Tracked) -> list[int]:
        return list(tracked.shm.cpu_cache_match_page_indexes.get_all())

    def _reach(self, tracked: Tracked, num_pages: int) -> int:
        ends: list[int] = [0, *tracked.shm.token_hash_page_len_list.get_all()]
        if num_pages not in range(len(ends)):
            raise TargetFault("host-pages", f"{num_pages} pages are found for a prompt that has {len(ends) - 1}")
        return ends[num_pages]

    def _arrive(self, tracked: Tracked, host_tokens: int) -> None:
        if tracked.host_tokens is None:
            tracked.host_tokens = host_tokens
            self._tell(events.Arrived(self._role, tracked.request.id, host_tokens))

    def _pass_on(self, message: Any) -> None:
        tracked = self._requests[message.group_req_id]
        self._reads.pop(tracked.number, None)
        self._arrive(tracked, self._reach(tracked, len(self._found(tracked))))
        self._node.inbox.append(message)

    def _checked(self, pages: list[int]) -> list[int]:
        if not all(page in range(len(self.pages)) for page in pages):
            raise TargetFault("host-pages", f"the CPU tier has {len(self.pages)} pages, and is asked for {pages}")
        return list(pages)

    def _poison(self, page: int | None, *arguments: object) -> None:
        if page is not None:
            self.words[self._checked([page])] = UNWRITTEN

    def _on_offloads_checked(self, *arguments: object) -> None:
        pending = {*map(id, self._module.cpu_cache_handle_queue)}
        ended = [task for task in self._offloads if id(task) not in pending]
        self._offloads, owners = [task for task in self._offloads if id(task) in pending], []
        for task in ended:
            request = self._requests[task.req_obj.req_id].request
            if not (pages := self._checked([page for page in task.page_indexes.tolist() if page != -1])):
                continue
            for page, was_ready in zip(pages, task.page_readies.tolist(), strict=False) if self._with_pages else ():
                if not was_ready:
                    end = self._requests.prefix(self.pages[page].hash_key, "a host page")[1]
                    self._tell(events.Stored(self._role, request.id, "host", end, self.words[page].tobytes()))
            self._tell(events.Moved(self._role, request.id, "offload", True))
            owners.append((request, pages, len(task.page_indexes)))
        # A full pool may leave two requests with the same pages, of which only the longer is due on the disk.
        owners.sort(key=lambda owner: -owner[2])
        for pages in self._queued:
            if not (owner := next((owner for owner in owners if owner[1] == pages), None)):
                raise Undrivable("it queues pages for the disk that are not those of one offload", part="storage")
            owners.remove(owner)
            self._backups.append((owner[0], pages))
        self._queued.clear()

    def _on_backed_up(self, *arguments: object) -> None:
        request, pages = self._first_backup(), self._backups.popleft()[1]
        places = {page: place for place, page in enumerate(self.replacement_queue())}
        order = tuple(np.argsort([places.get(page, -1) for page in pages], kind="stable").tolist())
        self._tell(events.Moved(self._role, request.id, "backup", request.fail.get("backup") != 0, order=order))


def _guard_capacity(queue: Any, name: str) -> None:
    """An overflow would show as one of several errors, or as a hang, since the count is kept just past the end."""
    add = getattr(queue, name := spelling(queue, name))

    def guarded(values: Any, *arguments: object, **keywords: object) -> Any:
        size = int(queue.size())
        if size + np.size(values) <= queue.capacity:
            return add(values, *arguments, **keywords)
        with suppress(ValueError, IndexError):
            refusal = add(values, *arguments, **keywords)
            if queue.size() == size and refusal is not None:
                return refusal
        raise TargetFault("disk-queue-overflow", f"the queue for the disk overflows its {queue.capacity} entries")

    setattr(queue, name, guarded)
