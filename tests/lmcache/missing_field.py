"""Hooks that give vLLM 0.34 the one field that LMCache 0.5.7 reads and that it no longer has."""

from vllm.v1.core.sched.output import CachedRequestData

CachedRequestData.resumed_req_ids = frozenset()  # it sends a resumed request as a new one
