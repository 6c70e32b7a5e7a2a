"""When a request matches, inserts and retires its window, and what HiCache copies, fetches and promises."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from hybridcheck_reference.config import SGLangConfig, WindowConfig
from hybridcheck_reference.events import Hits, Role
from hybridcheck_reference.rules.base import Contents, Impossible, Rules
from hybridcheck_reference.rules.host_pages import HostPages, Key, Transfer
from hybridcheck_reference.rules.prompts import Prompts
from hybridcheck_reference.rules.sglang.device import Resident, WindowDevice
from hybridcheck_reference.rules.sglang.states import STATE


@dataclass
class Progress:
    position: int  # in tokens; the rest is in pages
    branch_point: int
    is_first: bool  # whether this is the request's first admission
    counted: int = 0  # the nodes before this have counted the request as a hit
    step_start: int = 0  # in tokens


@dataclass
class Claim:
    """The host pages that are pinned for a request until it loads them."""

    keys: list[Key] = field(default_factory=list)
    end: int = 0
    fetch: Transfer | None = None
    fetch_start: int = 0  # the first Full page that is fetched
    is_fetched: bool = False


class SGLangRules(Rules):
    def __init__(self, config: SGLangConfig, role: Role, prompts: Prompts, paths: Counter[str]) -> None:
        super().__init__(prompts)
        self.config, self.role, self.paths, self.page = config, role, paths, config.page_size
        keeps_windows = config.windowed and role != "decode"  # a decode worker's windows stay with the request
        self.device = WindowDevice(config, keeps_windows, paths, self._write_back)
        self.host = HostPages(config.host_pages, paths)
        self.kinds = ["kv"]
        if keeps_windows:
            self.kinds.append("swa")
            if config.recurrent:
                self.kinds.append(STATE)
        self.prefixes = {request: list(prompt.prefixes.values()) for request, prompt in prompts.items()}
        self.progress: dict[str, Progress] = {}
        self.claims: dict[str, Claim] = {}

    def arrive(self, request: str) -> None:
        if self.role != "decode":
            self._prefetch(request, self._limit(request))

    def match(self, request: str) -> int:
        """The longest prefix with a whole window. A handoff brings its own window, so there the longest will do."""
        resident = self.device.residents[request] = Resident(request, self.prefixes[request])
        is_handoff = self.role == "decode" and request not in self.hits
        hit = matched = self.device.walk(resident, self._tail_start(request) if is_handoff else self._limit(request))
        while hit and not is_handoff and not self.device.is_resumable(resident.prefixes[hit - 1]):
            hit -= 1
        resident.shared = resident.allocated = hit
        resident.anchor = hit if self.config.anchored_walk in ("always", self.role) else 0
        self.device.move_window(resident, hit if is_handoff else max(0, hit - self.device.window_pages))
        self._use_state(request, hit)
        self.progress[request] = Progress(hit * self.page, matched, request not in self.hits)
        self.hits.setdefault(request, Hits(device=hit * self.page))
        return hit * self.page

    def load(self, request: str, ok: bool = True) -> int:
        resident, progress = self.device.residents[request], self.progress[request]
        claim = self.claims.get(request, Claim())
        must_wait = self.role == "decode" or self.config.hicache_storage_prefetch_policy == "wait_complete"
        if must_wait and claim.fetch in self.host.in_flight:
            raise Impossible(f"started request {request} before the prefetch that it must wait for had ended")
        if self.role == "decode":
            if all(map(self.host.is_ready, claim.keys)) and (ok or not claim.keys):
                self._restore(request, claim.end, claim)
            else:
                self.paths["broken promise"] += 1
        else:
            progress.branch_point, end = self._reach(request, self._limit(request))
            first = max(0, end - self.device.window_pages)
            if end > resident.shared and self.device.has_room(end - resident.shared, end - first):
                keys = self._pin(request, end)
                resident.shared = resident.allocated = self.device.walk(resident, end)
                self.device.move_window(resident, first)
                self._use_state(request, end)
                self.device.allocate(resident, end)
                if ok and (STATE, resident.prefixes[end - 1]) in keys:
                    self.device.checkpoint(resident, end)
                self._unpin(keys)
                if ok:
                    self._restore(request, end, claim)
                    self._insert(request, end)
        self._unpin(self.claims.pop(request, claim).keys)
        return progress.position

    def reserve(self, request: str) -> int:
        resident, limit = self.device.residents[request], self._tail_start(request)
        self.device.move_window(resident, limit)
        self.device.allocate(resident, ceil(self.prompts[request].length / self.page))
        self._prefetch(request, limit)
        if request not in self.claims:
            _, end = self._reach(request, limit)
            self.claims[request] = Claim(self._pin(request, end), end)
        return self.claims[request].end * self.page

    def receive(self, request: str) -> None:
        self.advance(request, self.prompts[request].length)
        self._insert(request, self.position(request) // self.page)

    def position(self, request: str) -> int:
        return self.progress[request].position

    def chunk_end(self, request: str) -> int:
        """A chunk must fit in the window pool, beside the window and the page that is being filled."""
        room = (self.device.num_windows - self.device.window_pages - 1) * self.page
        start, total = self.position(request), self.num_tokens[request]
        end = min(total, start + int(min(self.config.chunked_prefill_size, room)))
        if STATE not in self.kinds:
            return end
        # It ends where a checkpoint can be taken: at the branch point, the last page that can be hit, or any page.
        stops = [self.progress[request].branch_point, self._limit(request)]
        if end < total:
            stops.append(end // self.page)
        return min([end, *(stop * self.page for stop in stops if stop * self.page > start)])

    def allocate(self, request: str, num_tokens: int) -> None:
        self.progress[request].step_start = self.position(request)
        self.device.allocate(self.device.residents[request], ceil((self.position(request) + num_tokens) / self.page))

    def advance(self, request: str, position: int) -> None:
        self.progress[request].position = position
        self.device.residents[request].allocated = ceil(position / self.page)

    def after_prefill(self, request: str) -> None:
        """The first chunk to reach the branch point inserts up to there, and its own end only if the prompt's."""
        progress = self.progress[request]
        if STATE in self.kinds and progress.position % self.page == 0:
            self.device.checkpoint(self.device.residents[request], progress.position // self.page)
        is_branching = self.device.residents[request].shared < progress.branch_point <= progress.position // self.page
        if is_branching:
            self.paths["branch point"] += 1
            self._retire_window(request, progress.branch_point * self.page)
            self._insert(request, progress.branch_point)
        self._retire_window(request, progress.position)
        if not is_branching or progress.position >= self.prompts[request].length:
            self._insert(request, progress.position // self.page)

    def after_decode(self, request: str) -> None:
        """Upstream retires before a step, so the last step is followed by none."""
        progress, interval = self.progress[request], self.config.checkpoint_interval_tokens
        if STATE in self.kinds and (last := progress.position // interval * interval) > progress.step_start:
            self.paths["decode checkpoint"] += self.device.checkpoint(self.device.residents[request], last // self.page)
        if progress.position + 1 < self.prompts[request].final_length:
            # The next turn will resume from the checkpoint, and needs the window that goes with it.
            self._retire_window(request, self.device.states.own.get(request, 0) * self.page or progress.position)

    def release(self, request: str, is_complete: bool) -> None:
        self._unpin(self.claims.pop(request, Claim()).keys)
        if is_complete:
            self._insert(request, self.position(request) // self.page)
        self.device.residents.pop(request, None)
        self.device.states.own.pop(request, None)

    def keep(self, request: str, session: str) -> None:
        """All that is needed to resume from the deepest node that can be, in place of the last turn's."""
        ends = range(self.position(request) // self.page, 0, -1)
        end = next((end for end in ends if self.device.is_resumable(self.prefixes[request][end - 1])), 0)
        self.device.pinned[session] = self._needs(request, end)

    def close(self, session: str) -> None:
        self.device.pinned.pop(session, None)

    def settle(self, transfer: Transfer, ok: bool) -> bool:
        request, link, _ = transfer
        keys, ok = self.host.land(transfer, ok)
        self.device.pinned.pop(transfer, None)
        if ok and link == "offload":
            self._back_up(request, keys)
        else:
            self._unpin(keys)
        if link == "prefetch" and request in self.claims:
            self.claims[request].is_fetched = ok
        return ok

    def flush_device(self) -> None:
        self.device.flush()

    def device_contents(self) -> Contents:
        contents: Contents = {
            ("device", "kv", prefix): self.device.is_resumable(prefix) for prefix in self.device.nodes
        }
        contents |= {("device", STATE, prefix): True for prefix in self.device.states.in_tree}
        return contents | {("device", "swa", prefix): True for prefix in self.device.windows}

    def _use_state(self, request: str, num_pages: int) -> None:
        """A hit refreshes the one checkpoint that it reads."""
        if num_pages and self.device.has(key := (STATE, self.prefixes[request][num_pages - 1])):
            self.device.states.use(key[1])

    def _limit(self, request: str) -> int:
        """The last token is always computed."""
        return (self.num_tokens[request] - 1) // self.page

    def _tail_start(self, request: str) -> int:
        window = max(self.config.sliding_window, self.page) if isinstance(self.config, WindowConfig) else 0
        return max(0, self.prompts[request].length - 1 - window) // self.page

    def _retire_window(self, request: str, position: int) -> None:
        self.device.retire_before(
            self.device.residents[request], (position - 1) // self.page - self.device.window_pages
        )

    def _insert(self, request: str, num_pages: int) -> None:
        """Each node that is walked counts the request once, and is offloaded when it has enough hits."""
        resident, progress = self.device.residents[request], self.progress[request]
        self.device.insert(resident, num_pages)
        hits_needed = {"write_through": 1, "write_through_selective": 2}.get(self.config.hicache_write_policy)
        keys = []
        if hits_needed:
            for prefix in resident.prefixes[max(resident.anchor, progress.counted) : num_pages]:
                self.device.nodes[prefix].num_hits += 1
                if self.device.nodes[prefix].num_hits >= hits_needed or ("kv", prefix) in self.host.pages:
                    keys += [(kind, prefix) for kind in self.kinds if self._claim((kind, prefix))]
        progress.counted = num_pages
        if keys:
            path: list[Key] = [("kv", prefix) for prefix in resident.prefixes[:num_pages]]
            self.device.pinned[self.host.start(request, "offload", keys)] = path + keys

    def _write_back(self, key: Key, origin: str) -> None:
        if self.config.hicache_write_policy == "write_back" and self._claim(key):
            self.host.pages[key].ready = True
            self._back_up(origin, [key])

    def _claim(self, key: Key) -> bool:
        return self.device.has(key) and key not in self.host.pages and self.host.pin(key)

    def _back_up(self, request: str, keys: list[Key]) -> None:
        if self.config.has_storage:
            self.host.start(request, "backup", keys)
        else:
            self._unpin(keys)

    def _prefetch(self, request: str, limit: int) -> None:
        (full, start), (_, end) = self._reach(request, limit), self._reach(request, limit, with_storage=True)
        if (end - start) * self.page >= self.config.prefetch_threshold and (keys := self._pin(request, end)):
            missing = [key for key in keys if not self.host.is_ready(key) and self.host.pin(key)]
            self.claims[request] = Claim(keys, end, self.host.start(request, "prefetch", missing), full)

    def _restore(self, request: str, end: int, claim: Claim) -> None:
        progress = self.progress[request]
        start, progress.position = progress.position, end * self.page
        storage = max(0, progress.position - max(start, claim.fetch_start * self.page)) if claim.is_fetched else 0
        if progress.is_first:
            self.hits[request] = Hits(start, progress.position - start - storage, storage)

    def _needs(self, request: str, end: int) -> list[Key]:
        """Every Full page before `end`, the last window's pages, and the checkpoint."""
        first = {"kv": 0, "swa": max(0, end - self.device.window_pages), STATE: max(0, end - 1)}
        return [(kind, prefix) for kind in self.kinds for prefix in self.prefixes[request][first[kind] : end]]

    def _reach(self, request: str, limit: int, with_storage: bool = False) -> tuple[int, int]:
        """How far the tiers together have Full pages, and how far they can resume."""

        def is_there(key: Key) -> bool:
            return self.device.has(key) or self.host.is_ready(key) or (with_storage and key in self.host.stored)

        full = 0
        while full < limit and is_there(("kv", self.prefixes[request][full])):
            full += 1
        return full, next(end for end in range(full, -1, -1) if all(map(is_there, self._needs(request, end)[::-1])))

    def _pin(self, request: str, end: int) -> list[Key]:
        """All that is needed and not on the device, or nothing. Pages already on the host come first."""
        wanted = [key for key in self._needs(request, end) if not self.device.has(key)]
        pinned: list[Key] = []
        for key in sorted(wanted, key=lambda key: key not in self.host.pages):
            if not self.host.pin(key):
                self._unpin(pinned)
                return []
            pinned.append(key)
        return pinned

    def _unpin(self, keys: list[Key]) -> None:
        """Last page first, so that a prefix is replaced from its end."""
        self.host.unpin(keys[::-1])
