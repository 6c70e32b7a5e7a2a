"""Gives a request its adapter and its media, as far as they enter its keys. The witness needs no weights for them."""

from functools import cache
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from hybridcheck.session import Probe, Wrapper, wrap

from ..node import Engine
from ..requests import number_of


class Keys(Probe[Engine]):
    def applies(self) -> bool:
        return any(request.lora or request.media for request in self.node.plan.requests.values())

    def attach(self) -> None:
        wrap(self.node.core, "preprocess_add_request", self._add)

    def _add(self, request: Any) -> Wrapper:
        own = self.node.tracked(number := number_of(request.request_id)).request
        if own.lora:
            request.lora_request = LoRARequest(own.lora, number, own.lora)
        request.mm_features = [
            MultiModalFeatureSpec(
                data=None,
                modality="image",
                identifier=f"{item.name} {item.length}",  # the real ones are hashes of the content
                mm_position=PlaceholderRange(offset=item.start, length=item.length),
            )
            for item in own.media
        ]
        result = yield
        if own.media:
            result[0].__class__ = _with_no_encoder(result[0].__class__)
        return result


@cache
def _with_no_encoder(base: Any) -> type:
    class KeyedOnly(base):
        has_encoder_inputs = property(lambda self: False, lambda self, value: None)

    return KeyedOnly


PROBE = Keys
