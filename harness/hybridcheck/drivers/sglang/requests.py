"""What a worker knows of a request, and the messages that SGLang has for one."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hybridcheck.drivers.sglang.source import their
from hybridcheck.session.names import spelling
from hybridcheck_reference.events import Hits, Request

BOOTSTRAP_PORT = 8998


@dataclass
class Tracked:
    request: Request
    number: int
    req: Any = None  # SGLang's own, once the scheduler has made it
    reached: int | None = None  # how far it has been seen to get since it last had no memory
    last_decode: range | None = None  # the positions of its last step, if that only decoded
    route: str = ""  # by which it came by the state that it will resume from
    is_admitted: bool = False  # ever
    was_retracted: bool = False
    is_aborted: bool = False
    num_drafted: int = 0
    loaded_tokens: int = 0  # from the host, for its next admission
    ending: dict[str, Any] | None = None  # what its client was told
    cause: str = ""
    hits: Hits = field(default_factory=Hits)

    @property
    def rid(self) -> str:
        return f"{self.number}."  # an abort takes every id that begins with its own

    @property
    def row(self) -> int | None:
        return None if self.req is None else self.req.kv.req_pool_idx

    @property
    def state_slot(self) -> int | None:
        return None if self.req is None or self.req.kv.mamba_pool_idx is None else int(self.req.kv.mamba_pool_idx)

    def message(self, is_pd: bool, again: dict[str, Any] | None = None) -> Any:
        """As the tokenizer manager sends it. `again` is a decode node's own request for another prefill."""
        request, stops = self.request, self.request.stop_token
        sampling = their.SamplingParams(
            max_new_tokens=1 if again else request.max_new_tokens,
            temperature=0,
            stop_token_ids=None if stops is None or again else [stops],
        )
        sampling.normalize(None)
        unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
        fields: dict[str, Any] = dict.fromkeys(unused)
        if request.lora and hasattr(their.TokenizedGenerateReqInput, "lora_name"):  # which enters its KV events
            fields[spelling(their.TokenizedGenerateReqInput, "lora_name")] = request.lora
        if is_pd:
            room = again["bootstrap_room"] if again else self.number
            fields |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": BOOTSTRAP_PORT, "bootstrap_room": room}
        return their.TokenizedGenerateReqInput(
            rid=self.rid,
            input_ids=array("q", again["input_ids"] if again else request.prompt.tolist()),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=True,
            cache_salt=request.namespace or None,
            lora_id=(request.lora and f"adapter-{request.lora}") or None,  # the real ones are UUIDs
            priority=request.priority,
            session_id=request.session or None,
            **fields,
        )


def replies(output: Any) -> Iterator[tuple[str, list[int], dict[str, Any] | None, int | None]]:
    """Each request's id, new tokens, ending and hit in all tiers."""
    if isinstance(output, their.AbortReq):
        yield output.rid, [], output.finished_reason or {"type": "abort"}, None
    for index, rid in enumerate(output.rids) if isinstance(output, their.BatchTokenIDOutput) else ():
        if hasattr(output, "output_ids_flat"):
            tokens = output.output_ids_flat[slice(*output.output_ids_offsets[index : index + 2])]
        else:  # before 1.0
            tokens = output.output_ids[index]
        ending = output.finished_reasons[index]
        yield rid, [*map(int, tokens)], ending, _hit(output, index) if ending else None


def _hit(output: Any, index: int) -> int:
    stats = getattr(output, "request_stats", None)
    return int(stats[index].cached_tokens if stats else output.cached_tokens[index])
