"""Gives a request's adapter its name in the KV events. Only a server that had the weights would know it."""

from typing import Any

from hybridcheck.session import Probe, Wrapper, wrap

from ..node import Server


class Adapters(Probe[Server]):
    def applies(self) -> bool:
        return self.config.enable_kv_cache_events and any(each.lora for each in self.node.plan.requests.values())

    def attach(self) -> None:
        self._names = self.node.scheduler.kv_event_lora_names
        wrap(self.node.scheduler, "_record_kv_event_lora_name", self._record)

    def _record(self, req: Any) -> Wrapper:
        if req.lora_id:
            return self._names.register(req, self.node.of(req.rid).request.lora)
        return (yield)


PROBE = Adapters
