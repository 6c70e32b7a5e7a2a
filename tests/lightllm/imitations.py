"""LightLLM's two later redesigns, made again on the branch `lightspec`, since no whole tree of either can be had."""

import re
import shutil
from pathlib import Path

from checkouts import BACKENDS, INFER_BATCH, TREE, rename

BASE = "origin/lightspec"
FILES = Path(__file__).with_name("imitated")
BACKEND, HOST = f"{BACKENDS}/base_backend.py", f"{BACKENDS}/multi_level_kv_cache.py"
DECODE, MODEL = f"{BACKENDS}/pd/decode_node_impl/decode_impl.py", "common/basemodel/basemodel.py"
DRAFTS, MEMORY = "server/router/model_infer/mtp_speculative", "common/kv_cache_mem_manager"
HYBRID_NAMES = {
    "_linear_match_radix_cache": "_hybrid_match_radix_cache",
    "linear_att_(token_hash_list|len_to_big_page_id)": r"hybrid_\1",
    "tail_linear_att_small": "tail_small",
    "linear_att_(big|small)_page_buffers": r"\1_page_buffers",
    "_ReqLinkedList": "_ReqIndexPool",
}


def paged(folder):
    """With an allocator that takes slots back by page."""
    _take_slots_ahead(folder)
    shutil.copy(FILES / "page_allocator.py", folder / "lightllm" / MEMORY / "allocator.py")
    release = "self.allocator.release_pages(torch.as_tensor(free_index).cpu().numpy()[:: self.allocator.page_size])"
    _rewrite(folder, f"{MEMORY}/mem_manager.py", {r"self\.allocator\.free\(free_index\)": release})
    rename(folder, HYBRID_NAMES)
    return folder


def with_states(folder):
    """On top of paged KV."""
    _take_slots_ahead(folder)
    shutil.copy(FILES / "attention_state.py", folder / "lightllm/common")
    for step in (_register_states, _schedule_on_states, _compute_on_states, _move_states):
        step(folder)
    rename(folder, HYBRID_NAMES)
    return folder


def _rewrite(folder, name, changes):
    """Each pattern must be there. In one, `…` is any text, and as little as can be."""
    path = folder / "lightllm" / name
    text = path.read_text()
    for pattern, new in changes.items():
        text, count = re.subn(pattern.replace("…", r"[\s\S]*?"), new, text)
        assert count, pattern
    path.write_text(text)


def _take_slots_ahead(folder):
    flags = r"""\1"--page_size", type=int, default=1)
    parser.add_argument("--prefill_queue_strategy", default=None)
    parser.add_argument\g<0>""".replace(r"\1", "(", 1)
    _rewrite(folder, "server/api_cli.py", {r'\(\s*"--pd_kv_page_size"': flags})
    fields = r"\n    page_size: int = 1\n    prefill_queue_strategy: Optional[str] = None\g<0>"
    _rewrite(folder, "server/core/objs/start_args_type.py", {r"\n    pd_kv_page_size": fields})
    choose = """def _choose_queue(args: StartArgs):
    if args.prefill_queue_strategy is not None:
        return
    logger.info("choosing")
    args.prefill_queue_strategy = "shortest" if args.run_mode == "prefill" else "default"\n\n\n"""
    launcher = {r"def _set_envs_and_config": choose + r"\g<0>"}
    _rewrite(folder, "server/api_start.py", launcher | {r"    if args.enable_mps:": r"    _choose_queue(args)\n\g<0>"})
    margin = r"\g<0> + 10 + self.args.page_size"
    _rewrite(folder, "server/router/manager.py", {r"max\(8, self.args.mtp_step \* 2\)": margin})
    margin = r"\g<0> + 10 + 2 * self.args.mtp_step + self.args.page_size"
    _rewrite(folder, "server/router/req_queue/chunked_prefill/impl_for_pd.py", {r"params.max_new_tokens": margin})
    hold_page = {r"\(layer_num, size \+ 1,": "(layer_num, size + get_env_start_args().page_size,"}
    _rewrite(folder, f"{MEMORY}/mem_manager.py", hold_page)
    take = """    def _missing(self, req, count):
        return -(-max(0, req.cur_kv_len + count - req.hold_kv_len) // self.args.page_size) * self.args.page_size

    def _alloc_req_kv_mem(self, req, count):
        self.radix_cache.free_radix_cache_to_get_enough_token(count)
        slots = self.model.mem_manager.allocator.alloc(count)
        self.model.req_manager.req_to_token_indexs[req.req_idx, req.hold_kv_len : req.hold_kv_len + count] = slots
        req.hold_kv_len += count
        return slots\n\n"""
    _rewrite(folder, BACKEND, {
        r"    def _get_classed_reqs": take + r"\g<0>",
        r"        support_overlap = self.support_overlap\n": r'''\g<0>\
        if {"default": False, "shortest": True}[self.args.prefill_queue_strategy]:
            ready_reqs = sorted(ready_reqs, key=lambda req: req.shm_req.input_len)\n'''.replace("\\\n", ""),
        r"token_num = req_obj.decode_need_token_num\(\)": '''\
token_num = self._missing(req_obj, req_obj.decode_need_token_num())
                if token_num and self.args.page_size < 8:
                    token_num += 8 // self.args.page_size * self.args.page_size''',
        r"decode_reqs.append\(req_obj\)": r"\g<0>\n                    self._alloc_req_kv_mem(req_obj, token_num)",
        r"if token_num <= can_alloc_token_num:(\s+prefill_tokens…)can_alloc_token_num -= token_num": r'''\
if (missing := self._missing(req_obj, token_num)) <= can_alloc_token_num:\1can_alloc_token_num -= missing
                    self._alloc_req_kv_mem(req_obj, missing)'''.removeprefix("\\\n"),
    })  # fmt: skip
    _rewrite(folder, INFER_BATCH, {
        r"( +)(req|self).cur_kv_len = 0\n": r"\1\2.cur_kv_len = \2.hold_kv_len = 0\n",
        r"if req.cur_kv_len == 0:": "if req.hold_kv_len == 0:",
        r"(\[(req.linear_att_cache_len|tail_big_page_token_num|shared_kv_len) : req.)cur": r"\1hold",
        r"        if self.cur_kv_len == 0:\n": r"        self.hold_kv_len = self.cur_kv_len\n\g<0>",
    })  # fmt: skip
    unallocated = {r" +if g_infer_context.radix_cache is not None:…mem_manager.alloc.*\n": ""}
    _rewrite(folder, f"{BACKENDS}/generic_pre_process.py", unallocated | {r" +mem_indexes_cpu=.*\n": ""})
    _rewrite(folder, "common/basemodel/batch_objs.py", {
        r" +if self.mem_indexes is None:\n.*\n": "",
        r" +(assert self.mem_indexes|mem_indexes = self.mem_indexes|assert mem_indexes).*\n": "",
    })  # fmt: skip
    gather = """table, ends = self.req_manager.req_to_token_indexs, model_input.b_seq_len
        starts = model_input.b_ready_cache_len if model_input.is_prefill else ends - 1
        spans = zip(model_input.b_req_idx.tolist(), starts.tolist(), ends.tolist())
        model_input.mem_indexes = torch.cat([table[0, :0], *(table[row, start:end] for row, start, end in spans)])"""
    _rewrite(folder, MODEL, {
        r"assert model_input.mem_indexes.is_cuda": gather,
        r" +(init_req_to_token_indexes|copy_kv_index_to_req)\(\n…\n {8}\)\n": "",
        r"        self.max_total_token_num = self.mem_manager.size\n":
            r"\g<0>        self.req_manager.req_to_token_indexs[-1] = self.max_total_token_num\n",
    })  # fmt: skip
    _rewrite(folder, f"{DRAFTS}/utils.py", {
        r"    if token_count == 0:…mem_manager.alloc.*": "    return torch.zeros(token_count, dtype=torch.int32)",
        r"    mem_indexes_to_free = \[\]…dim=0\)\)": "",
    })  # fmt: skip
    _rewrite(folder, f"{DRAFTS}/proposers/base.py", {r"assert self.free_mask_cpu.shape.*": "pass"})
    _rewrite(folder, f"{BACKENDS}/dp_backend/impl.py", {r"torch.cat\(\(model_input0.mem_indexes_cpu.*": "None"})
    _rewrite(folder, HOST, {
        r"g_infer_context.req_manager.mem_manager.alloc.*": "self.backend._alloc_req_kv_mem(req, need_token_num)",
    })  # fmt: skip
    _rewrite(folder, DECODE, {
        r"if self.radix_cache is not None:…\] = mem_indexes":
            "mem_indexes = self._alloc_req_kv_mem(req_obj, self._missing(req_obj, need_mem_size))[:need_mem_size]",
        r"error_mem_len = req_obj.cur_kv_len": "error_mem_len = req_obj.hold_kv_len",
        r"req_obj.cur_kv_len -= error_mem_len": "req_obj.cur_kv_len = req_obj.hold_kv_len = old_prefix_len",
    })  # fmt: skip


def _register_states(folder):
    """The constructor makes no pool, and the rest of a model's set-up comes after the backend has made them."""
    runtime = """        self.load_weights(self.weight_dict)

    def prepare_attention_states(self, manager):
        from lightllm.common.attention_state import GDNState, GQAState
        from lightllm.common.linear_att_cache_manager import LinearAttCacheConfig

        self.att_state_manager, config = manager, LinearAttCacheConfig.load_from_args()
        layers = [layer.layer_num_ for layer in self.layers_infer]
        full = [each for each in layers if (each + 1) % self.config["full_attention_interval"] == 0]
        manager.full_states.append(GQAState(full, config))
        if not self.is_mtp_draft_model:
            manager.gdn = GDNState([each for each in layers if each not in full], config, self.max_req_num + 1)

    def init_runtime(self):
        self._check_mem_size()\n"""
    _rewrite(folder, MODEL, {
        r"        with self.torch_memory_saver.region\(tag=MemoryTag.KV_CACHE\):…self._check_mem_size\(\)\n": "",
        r"        self.load_weights\(self.weight_dict\)\n": runtime,
        r"infer_state.mem_manager = self.mem_manager": "infer_state.att_state_manager = self.att_state_manager",
        r"self.mem_manager.HOLD_TOKEN_MEMINDEX": "self.max_total_token_num",
        r"self.mem_manager\.": "self.att_state_manager.full_att_allocator.",
    })  # fmt: skip
    register = """        from lightllm.common.attention_state import AttentionStateManager
        from lightllm.common.req_manager import ReqManager

        self.draft_models, manager = [], AttentionStateManager()
        if self.args.mtp_mode is not None:
            self.init_mtp_draft_model(model_kvargs)
        rows = ReqManager(self.model.max_req_num, max(self.model.batch_max_tokens, self.model.max_seq_length), None)
        for model in (self.model, *self.draft_models):
            model.req_manager = rows
            model.prepare_attention_states(manager)
        manager.initialize_storage(self.args, max_total_token_num)
        for model in (self.model, *self.draft_models):
            model.init_runtime()
        self.is_linear_att_mixed_model = True\n\n"""
    _rewrite(folder, BACKEND, {
        r" +self.init_mtp_draft_model\(model_kvargs\)\n": "",
        r"        self.is_linear_att_mixed_model = isinstance…(?=        if not self.use_dynamic)": register,
        r"kv_cache_mem_manager=…cache_manager,": "att_state_manager=manager,",
        r'("max_total_token_num": )self.model.mem_manager.size': r'\1main_kvargs["max_total_token_num"]',
        r"self.model.mem_manager.write_to_shm.*": "manager.publish()",
        r"self.model.mem_manager(.allocator)?\.": "self.model.att_state_manager.full_att_allocator.",
    })  # fmt: skip


def _schedule_on_states(folder):
    big, small = (f"att_state_manager.bounded_att_{size}_page_allocator" for size in ("big", "small"))
    _rewrite(folder, TREE, {
        r"kv_cache_mem_manager=None,\s+linear_att_small_page_buffers=None,": "att_state_manager=None,",
        r"self.mem_manager: MemoryManager = .*": "self.att_state_manager = att_state_manager",
        r" +(self.linear_att_\w+_page_buffers: |assert self.mem_manager).*\n": "",
        r"self.mem_manager(.allocator)?\.": "self.att_state_manager.full_att_allocator.",
        r"linear_att_big_page_buffers": big,
        r"linear_att_small_page_buffers": small,
        r"free_state_cache\((free_indexes=)?": "free(",
        r"get_free_cache_num\(\)": "free_count",
    })  # fmt: skip
    _rewrite(folder, "common/req_manager.py", {r" +self.mem_manager.free\(free_token_index\)\n": ""})
    free = r"\g<0>\n\1self.att_state_manager.full_att_allocator.free(free_token_index)"
    restore = r"g_infer_context.att_state_manager.restore(self.req_idx, "
    _rewrite(folder, INFER_BATCH, {
        r"isinstance\(self.req_manager, ReqManagerForMamba\)":
            r"True\n        self.att_state_manager = backend.model.att_state_manager",
        r"( +)self.req_manager.free(_token)?\(.*": free,
        r"self.req_manager.mem_manager.allocator": "self.att_state_manager.full_att_allocator",
        r"radix_cache.mem_manager.alloc": "radix_cache.att_state_manager.full_att_allocator.alloc",
        r"mem_manager.operator.copy_mem_to_mem": "att_state_manager.copy_full_att_tokens",
        r"self.radix_cache.linear_att_big_page_buffers.free_state_cache": f"self.{big}.free",
        r"self.radix_cache.linear_att_big_page_buffers.alloc_one_state_cache\(\)": f"self.{big}.alloc(1)[0]",
        r"        if any\(buffer_id != -1…mtp_step,\n +\)": '''\
        for req, slot in zip(reqs, big_page_buffer_ids):
            if slot != -1:
                self.att_state_manager.save(req.req_idx, "big", slot)''',
        r"self.radix_cache.linear_att_small_page_buffers.alloc_one_state_cache\(\)":
            f"(self.{small} and self.{small}.alloc(1) or [None])[0]",
        r"conv_src_idx = …gpu_ssm_state, non_blocking=True\)":
            'self.att_state_manager.save(req.req_idx, "small", req.tail_linear_att_small_page_buffer_id)',
        r"g_infer_context.req_manager.copy_big_page…req=self\s+\)": restore + '"big", share_node.big_page_buffer_idx)',
        r"g_infer_context.req_manager.copy_small_page…,\s+\)": restore + '"small", share_node.small_page_buffer_idx)',
        r"req_manager.init_linear_att_state\(req=self\)": "att_state_manager.gdn.put(self.req_idx, 0, 0)",
    })  # fmt: skip
    index = "att_state_manager.gdn.mtp_state_index"
    _rewrite(folder, f"{DRAFTS}/utils.py", {r"req_manager.req_to_mtp_state_index": index})
    _rewrite(folder, DECODE, {r"model.mem_manager.free": "model.att_state_manager.full_att_allocator.free"})


def _compute_on_states(folder):
    state = "infer_state.att_state_manager.state_of(self.layer_num_)"
    _rewrite(folder, "common/basemodel/layer_infer/template/transformer_layer_infer_template.py", {
        r"mem_manager = infer_state.mem_manager…\n {8}\)":
            f"{state}.write_full_att_kv(self.layer_num_, infer_state.mem_index, cache_kv)",
    })  # fmt: skip
    views = {r"infer_state.mem_manager.get_att_input_params\(layer_index=": f"{state}.get_layer_view("}
    _rewrite(folder, "models/llama/layer_infer/transformer_layer_infer.py", views)
    _rewrite(folder, "models/qwen3next/layer_infer/transformer_layer_infer.py", {r" +assert isinstance.*MemM.*\n": ""})
    _rewrite(folder, "common/basemodel/attention/linear/gdn.py", {
        r"req_manager.get_mamba_cache": "att_state_manager.gdn.get_layer_view",
        r"req_manager.req_to_mtp_state_index": "att_state_manager.gdn.mtp_state_index",
    })  # fmt: skip


def _move_states(folder):
    """To and from the CPU tier, and between PD nodes."""
    load = """size, first = self.args.cpu_cache_token_page_size, _start + self.args.cpu_cache_token_page_size
                    ends = range(first, req.cur_kv_len + 1, size)
                    slots = mem_manager.bounded_att_big_page_allocator.alloc(len(ends))
                    req.linear_att_len_to_big_page_id.update(zip(ends, slots))
                    pages = self.cpu_cache_client.cpu_kv_cache_tensor
                    mem_manager.read_req_from_cpu(mem_indexes_cuda, pages, need_pages, slots, req.req_idx)"""
    offload = """shared = g_infer_context.radix_cache.get_big_page_ids_by_node(req.shared_kv_node)
            size = self.args.cpu_cache_token_page_size
            slots = {(index + 1) * size: slot for index, slot in enumerate(shared)}
            slots.update(req.linear_att_len_to_big_page_id)
            tail = "small", req.tail_linear_att_small_page_buffer_id
            places = [tail if end % size else ("big", slots[end]) for end in page_len_list[:item_size]]
            pages = self.cpu_cache_client.cpu_kv_cache_tensor
            mem_manager.write_req_to_cpu(token_indexes, pages, page_list, ready_list, places)"""
    _rewrite(folder, HOST, {
        r"model.mem_manager": "model.att_state_manager",
        r"mem_manager.operator.load_cpu_cache_to_gpu…req=req,\s+\)": load,
        r"mem_manager.operator.offload_gpu_kv…req=req,\s+\)": offload,
    })  # fmt: skip
    for role, move in (("prefill", "write_to_pd_page"), ("decode", "read_from_pd_page")):
        _rewrite(folder, f"{BACKENDS}/pd/{role}_node_impl/{role}_trans_process.py", {
            r"kv_cache_mem_manager import MemoryManager": "attention_state import AttentionStateManager",
            r"\bMemoryManager": "AttentionStateManager",
            r"loads_from_shm\((rank_in_node=)?": "load(",
            r"alloc_paged_kv_move_buffer": "alloc_pd_pages",
            r"write_mem_to_page_kv_move_buffer|read_page_kv_move_buffer_to_mem": move,
        })  # fmt: skip
