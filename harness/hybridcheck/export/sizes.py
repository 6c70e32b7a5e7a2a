"""Edits that make a case larger and keep what is near a boundary near it."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from hybridcheck.schedule.case import Case, Step, Submit, prompt_length, segment_length

MAX_NEW_TOKENS = 10_000
# The config keys that count tokens, in any policy. A key that counts pages or blocks needs no change.
TOKEN_KEYS = """
    device_tokens chunked_prefill_size max_num_batched_tokens batch_max_tokens max_req_total_len max_model_len
    sliding_window window_tokens window_block_size long_prefill_token_threshold prefix_cache_retention_interval
    prefix_match_unit prefill_checkpoint_alignment prefetch_threshold mamba_track_interval mamba_chunk_size
    pd_kv_page_size cpu_cache_min_load_tokens cpu_cache_min_prompt_tokens disk_cache_prompt_limit_length
""".split()  # noqa: SIM905
GRID_KEYS = ("window_block_size", "prefix_match_unit", "prefill_checkpoint_alignment", "mamba_chunk_size")
POOL_KEYS = ("device_tokens", "max_req_total_len", "max_model_len")


def with_pages_of(case: Case, page_key: str, new_tokens: int) -> Iterator[Case]:
    """First with each length as far from the nearest page's edge as it was, and then with all in proportion."""
    old_tokens = case.settings().page_tokens

    def in_proportion(count: int) -> int:
        return count * new_tokens // old_tokens

    def near_edge(count: int) -> int:
        num_pages = (count + (old_tokens - 1) // 2) // old_tokens
        return count + num_pages * (new_tokens - old_tokens)

    for move in (near_edge, in_proportion):
        config: dict[str, Any] = case.config | {page_key: new_tokens}
        for key in filter(case.config.get, TOKEN_KEYS):
            config[key] = in_proportion(config[key]) if key in GRID_KEYS else move(config[key])
        yield _with_positions(replace(case, config=config), move)


def with_longer_prompts(case: Case, num_tokens: int) -> Case:
    """Each begins with so many more."""
    pools = {key: case.config[key] + num_tokens for key in POOL_KEYS if case.config.get(key)}
    return _with_positions(replace(case, config=case.config | pools), lambda position: position + num_tokens)


def _with_positions(case: Case, move: Callable[[int], int]) -> Case:
    old, new, steps = case.submits(), dict[str, Submit](), list[Step]()
    for step in case.steps:
        if step != "drain" and step.submit:
            new[step.submit.id] = _moved(step.submit, move, old, new)
            step = replace(step, submit=new[step.submit.id])
        elif step != "drain" and step.until:
            step = replace(step, until=replace(step.until, tokens=move(step.until.tokens)))
        steps.append(step)
    return replace(case, steps=tuple(steps))


def _moved(submit: Submit, move: Callable[[int], int], old: dict[str, Submit], new: dict[str, Submit]) -> Submit:
    prompt, old_end, new_end = [], 0, 0
    for segment in submit.prompt:
        old_end += segment_length(segment, old)
        if isinstance(segment, tuple):
            segment = (segment[0], max(1, move(old_end) - new_end))
        new_end += segment_length(segment, new)
        prompt.append(segment)
    total = move(prompt_length(submit, old) + submit.max_new_tokens)
    num_new = submit.max_new_tokens if submit.stop_at or submit.max_new_tokens == 1 else total - new_end
    return replace(submit, prompt=tuple(prompt), max_new_tokens=min(max(1, num_new), MAX_NEW_TOKENS))
