"""What a node knows of a request, and the request as vLLM's front end would make it."""

from dataclasses import dataclass, field
from inspect import signature
from typing import Any

from hybridcheck.drivers.vllm.source import their
from hybridcheck_reference.events import Hits, Reason, Request

TheirRequest: Any = their.Request
NO_EOS = dict.fromkeys(signature(TheirRequest).parameters.keys() & {"eos_token_id"})  # which early releases ask for


class KeyedOnly(TheirRequest):
    """Its media enter its keys, and the witness needs no encoder for them."""

    has_encoder_inputs = property(lambda self: False, lambda self, value: None)


@dataclass
class Tracked:
    request: Request
    number: int
    theirs: Any = None
    is_running: bool = False
    matched: int = 0  # at its last admission
    arrived: int = 0  # by the load that followed it
    reached: int | None = None  # by its last step, since it last had none
    route: str = "hit"  # by which it came by what it will resume from
    num_admissions: int = 0
    num_lookups: int = 0  # of those, before its first preemption
    was_preempted: bool = False
    pulled_tokens: int = 0  # from the prefill node
    num_drafted: int = 0
    hits: Hits = field(default_factory=Hits)
    reported: Hits | None = None
    ending: Reason | None = None

    @property
    def rid(self) -> str:
        return str(self.number)

    @property
    def is_first_stay(self) -> bool:
        return self.num_admissions == 1

    def make(self, hasher: Any, max_tokens: int, transfer: dict[str, Any] | None) -> Any:
        request = self.request
        sampling = their.SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            stop_token_ids=[] if request.stop_token is None else [request.stop_token],
            extra_args=transfer and {"kv_transfer_params": transfer},
        )
        media = [
            their.MultiModalFeatureSpec(
                data=None,
                modality="image",
                identifier=f"{item.name} {item.length}",  # the real ones are hashes of the content
                mm_position=their.PlaceholderRange(offset=item.start, length=item.length),
            )
            for item in request.media
        ]
        self.theirs = (KeyedOnly if media else TheirRequest)(
            request_id=self.rid,
            prompt_token_ids=request.prompt.tolist(),
            sampling_params=sampling,
            pooling_params=None,
            arrival_time=self.number,
            mm_features=media,
            lora_request=their.LoRARequest(request.lora, self.number, request.lora) if request.lora else None,
            cache_salt=request.namespace or None,
            priority=request.priority,
            block_hasher=hasher,
            **NO_EOS,
        )
        return self.theirs
