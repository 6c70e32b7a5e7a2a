"""NumPy twins of LightLLM's copy kernels. `make test-lightllm` holds each to the interpreter."""

from typing import Any

import numpy as np

from hybridcheck.simulator.triton.twins import Twin, indexes


def write_kv(a: Any) -> None:
    a.Out[indexes(a.Dest_loc)] = _exactly(a.K, len(a.Dest_loc))


def copy_slots(a: Any) -> None:
    a.kv_buffer[:, indexes(a.dst_mem_index)] = a.kv_buffer.take(indexes(a.src_mem_index), 1)


def scatter_tokens(a: Any) -> None:
    chosen = slice(None) if a.HAS_OUT_IS_NONE else a.b_has_out.astype(bool)
    rows, columns = indexes(a.b_req_idx)[chosen], indexes(_exactly(a.b_mtp_index, a.num_size))[chosen]
    a.req_to_next_token_ids[rows, columns] = a.next_token_ids[chosen]


def move_pd_page(a: Any) -> None:
    slots, heads = indexes(a.mem_index_ptr), slice(a.page_head_start, a.page_head_start + a.page_write_head_num)
    for page, pool in ((a.k_page_ptr, a.k_ptr), (a.v_page_ptr, a.v_ptr)):
        part = page[: len(slots), :, heads].swapaxes(0, 1)
        if a.page_head_start < 0 or part.shape[2:] != pool.shape[2:]:
            raise IndexError
        if a.IS_WRITE:
            part[:] = pool[:, slots]
        else:
            pool[:, slots] = part


def save_big_checkpoints(a: Any) -> None:
    for row, slot in zip(indexes(a.b_req_idx).tolist(), a.big_page_buffer_ids.tolist(), strict=True):
        if slot != -1:
            a.cpu_kv_conv_ptr[_place(slot)] = a.gpu_conv_ptr[:, row].reshape(len(a.gpu_conv_ptr), -1)
            a.cpu_kv_ssm_ptr[slot] = a.gpu_ssm_ptr[:, row * (a.mtp_step + 1)]


def copy_checkpoint(a: Any) -> None:
    a.dst_conv_state[:], a.dst_ssm_state[:] = a.src_conv_state, a.src_ssm_state


def offload(a: Any) -> None:
    for index, page in enumerate(a.page_indexes_ptr.tolist()):
        if page != -1 and not a.page_readies_ptr[index]:
            slots, rows, conv, ssm, checkpoint = _host_page(a, index)
            rows[:] = a.gpu_kv_full_att_state[slots]
            conv[:], ssm[:] = a.cpu_kv_conv_state[checkpoint], a.cpu_kv_ssm_state[checkpoint]


def load(a: Any) -> None:
    for index in range(a.page_num):
        slots, rows, conv, ssm, checkpoint = _host_page(a, index)
        a.gpu_kv_full_att_state[slots] = rows
        a.cpu_kv_conv_state[checkpoint], a.cpu_kv_ssm_state[checkpoint] = conv, ssm


def shift_inputs(a: Any) -> None:
    a.new_input_ids_ptr[:-1] = _exactly(a.old_input_ids_ptr, a.b1_cu_q_seq_len_ptr[-1])[1:]
    a.new_input_ids_ptr[indexes(a.b1_cu_q_seq_len_ptr[1:] - 1)] = a.insert_tail_input_ids


def verify_drafts(a: Any) -> None:
    for index, (first, end, row) in enumerate(_requests(a)):
        is_right = a.req_to_next_token_ids[row, 1 : end - first] == a.new_next_token_ids[first : end - 1]
        a.mtp_accept_len[index] = count = [*is_right.tolist(), False].index(False) + 1
        a.accepted_index[first:end] = np.arange(end - first) < count


def keep_state_index(a: Any) -> None:
    for first, end, row in _requests(a):
        a.req_to_mtp_state_index[row] = a.b_mtp_index[first:end][a.accepted_index[first:end] == 1].max(initial=-1)


def keep_drafts(a: Any) -> None:
    firsts = indexes(a.b_req_mtp_start_loc)
    drafts = a.all_next_token_ids[indexes(firsts + _exactly(a.mtp_accept_len, len(firsts)) - 1)]
    a.req_to_next_token_ids[indexes(a.b_req_idx[firsts]), : a.mtp_step] = drafts


def _exactly(values: Any, count: int) -> Any:
    if len(values) != count:  # NumPy might stretch them
        raise ValueError
    return values


def _place(index: int) -> int:
    if index < 0:
        raise IndexError
    return index


def _requests(a: Any) -> list[tuple[int, int, int]]:
    """Each one's part of the batch, and its row."""
    firsts = indexes(a.b_req_mtp_start_loc).tolist()
    spans = zip(firsts, [*firsts[1:], a.req_mtp_all_num], strict=True)
    return [(first, first + 1 + _place(end - first - 1), _place(a.b_req_idx[first])) for first, end in spans]


def _host_page(a: Any, index: int) -> tuple[Any, Any, Any, Any, int]:
    """The slots of its tokens, this rank's KV, window and SSM in it, and the checkpoint that goes with it."""
    size, page, rank = a.big_page_token_num, _place(a.page_indexes_ptr[index]), _place(a.tp_rank)
    slots = _exactly(a.mem_indexes_ptr[index * size :][:size], size)
    slots = indexes(slots[: np.count_nonzero(slots != -1)])  # a tail page is padded
    if a.head_scale_size != 1:
        raise ValueError
    rows = a.cpu_cache_full_att[page, rank].reshape(size, *a.gpu_kv_full_att_state.shape[1:])[: len(slots)]
    return slots, rows, a.cpu_cache_conv[page, rank], a.cpu_cache_ssm[page, rank], _place(a.big_page_buffer_ids[index])


# By `twins.digest`, at 87881ae7.
TWINS: dict[str, Twin] = {
    "6c05e49b7f44cb8c": copy_checkpoint,
    "943ada5886341120": copy_slots,
    "be5ae61b430bcc98": keep_drafts,
    "6500e928d9d5c402": keep_state_index,
    "5ab509daa2591127": load,
    "f8cd119d26e573f1": move_pd_page,
    "ef8697784b6810c2": offload,
    "394eeb1fd3d47aa2": save_big_checkpoints,
    "a2b373d0d5015ed8": scatter_tokens,
    "d26e3f68dd98c2c7": shift_inputs,
    "17284651ead6aa01": verify_drafts,
    "59795684e231bba6": write_kv,
}
