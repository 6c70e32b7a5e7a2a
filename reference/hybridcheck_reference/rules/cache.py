"""One worker's tiers together."""

from collections import Counter

from hybridcheck_reference.config import MAX_TOKENS, Config
from hybridcheck_reference.events import Hits, Role, Tier
from hybridcheck_reference.rules.device import DeviceRules
from hybridcheck_reference.rules.host import HostRules
from hybridcheck_reference.rules.prompts import Prefix, Prompts


class CacheRules:
    def __init__(self, config: Config, role: Role, prompts: Prompts, paths: Counter[str]) -> None:
        self.config, self.prompts = config, prompts
        # A decode worker is sent only the final recurrent state, so it could never fill a big page's checkpoint.
        no_big_pages = role == "decode" and config.recurrent
        self.device = DeviceRules(config, 2 * MAX_TOKENS if no_big_pages else config.big_page_tokens, paths)
        self.host = HostRules(config, 0 if role == "decode" else config.host_pages, paths)
        self.hits: dict[str, Hits] = {}  # from a request's first admission; resuming after a pause is no hit

    def arrive(self, request: str) -> None:
        self.host.arrive(request, self.prompts[request])

    def match(self, request: str) -> int:
        position = self.device.match(request, self.prompts[request])
        self.hits.setdefault(request, Hits(device=position))
        return position

    def load(self, request: str) -> int:
        """Extends the device hit with host pages, if that is worth a copy and there is room."""
        position = self.device.tenants[request].position
        host_end, end = self.host.take_found(request)
        worth_it = self.prompts[request].length >= self.config.cpu_cache_min_prompt_tokens
        if not (worth_it and self.config.cpu_cache_min_load_tokens <= end - position <= self.device.available_tokens()):
            return position
        self.device.allocate(request, end - position)
        self.device.advance(request, end)
        self.hits[request] = Hits(position, max(0, host_end - position), end - max(host_end, position))
        return end

    def retire(self, request: str) -> None:
        if request in self.device.tenants:
            self.host.retire(request, self.device.tenants[request])

    def release(self, request: str) -> None:
        self.host.take_found(request)
        if request in self.device.tenants:
            self.device.release(request)

    def flush(self, tier: Tier) -> None:
        {"device": self.device.flush, "host": self.host.flush, "storage": self.host.stored.clear}[tier]()

    def damage_storage(self) -> None:
        self.host.stored = dict.fromkeys(self.host.stored, False)

    def contents(self) -> dict[tuple[Tier, Prefix], bool]:
        """Each prefix on the device and the host, and whether a request can resume from it."""
        contents: dict[tuple[Tier, Prefix], bool] = {}
        contents.update((("device", prefix), node.resumable) for prefix, node in self.device.nodes.items())
        contents.update((("host", prefix), page.ready) for prefix, page in self.host.pages.items())
        return contents
