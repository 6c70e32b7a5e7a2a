"""One-line mutants in a copy of LightLLM. The written cases alone must find each, and call it a finding."""

import pytest
from checkouts import BACKENDS, CURRENT, INFER_BATCH, KNOWN, OPERATOR, TREE

from support import ROOT, read_report

MEMORY = "common/kv_cache_mem_manager/qwen3next_mem_manager.py"
HOST = "server/multi_level_kv_cache"

MUTATIONS = {
    "small-page SSM index without its stride": (INFER_BATCH, "req.req_idx * (self.args.mtp_step + 1)", "req.req_idx", "state."),
    "layer of the KV write": (OPERATOR, "layer_index // self.linear_config.full_attention_interval", "0", "state."),
    "layer of the KV read": (MEMORY, "layer_index // self.linear_config.full_attention_interval", "0", "state."),
    "layer of the draft's KV read": (MEMORY, "-= self.linear_config.linear_layer_num", "-= self.linear_config.linear_layer_num + 1", "state."),
    "rank of the host load": (OPERATOR, "tp_rank=get_current_rank_in_dp()", "tp_rank=0", "state."),
    "order of the host load": (OPERATOR, "big_page_buffer_ids_cpu.reverse()", "pass", "state."),
    "import in the model": ("models/qwen3next/model.py", "import ReqManagerForMamba", "import ReqManagerForMambo", "crash.ImportError"),
    "method in DP's prefill": (f"{BACKENDS}/dp_backend/impl.py", "g_infer_context.copy_linear_att_state_to_cache_buffer(", "g_infer_context.save_state(", "crash.AttributeError"),
    "attribute that nothing sets": (INFER_BATCH, "    def _init_all_state(self):", "    def _init_all_state(self):\n        g_infer_context.backend.model.new_thing", "crash.AttributeError"),
    "page under another hash": (f"{HOST}/cpu_cache_client.py", "cur_page.hash_key = hash_key", "cur_page.hash_key = hash_key + 1", "crash.unknown-hash"),
    "host match past a missing page": (f"{HOST}/manager.py", "                break\n            all_pages", "                continue\n            all_pages", "state."),
    "pages kept after a disk write": (f"{HOST}/disk_cache_worker.py", "self.cpu_cache_client.deref_pages(page_list=remining_indexes)", "pass", "accounting."),
    "signal to the other thread": (f"{BACKENDS}/chunked_prefill/impl.py", "event_pack.notify_pre_post_handle()", "pass", "crash.deadlock"),
    "bound of a batch": (f"{BACKENDS}/generic_pre_process.py", "max(b_q_seq_len)", "min(b_q_seq_len)", "crash.batch"),
    "column of a batch": (f"{BACKENDS}/generic_pre_process.py", "b_is_decode_req.append(False)", "pass", "crash.batch"),
    "notice to a peer that was never added": (f"{BACKENDS}/pd/nixl_kv_transporter.py", "            self.connect_add_remote_agent(_remote_agent)\n\n        new_trans_task: PDChunckedTransTask = copy.copy(trans_task)\n        new_trans_task.write_stage = \"ready\"", "\n        new_trans_task = copy.copy(trans_task)\n        new_trans_task.write_stage = \"ready\"", "crash."),
    "router's view of the tree": ("server/router/dynamic_prompt/radix_cache.py", "return self.tree_total_tokens_num.arr[0] -", "return self.tree_total_tokens_num.arr[0] +", "accounting."),
    "release after a hit and a lost page": (f"{BACKENDS}/pd/decode_node_impl/decode_impl.py", "cur_kv_len - old_prefix_len", "cur_kv_len", ""),
}  # fmt: skip


@pytest.mark.parametrize("name", MUTATIONS)
def test_verify_finds(unpack, cli, name):
    *edit, signature = MUTATIONS[name]
    status, output = cli(
        "verify", "--target", f"lightllm:{unpack(CURRENT, [edit])}", "--known", KNOWN, "--json", "r.json"
    )
    assert status == 1, output
    assert any(each.startswith(signature) for each in read_report()["signatures"]), output


def test_bisect_blames_the_load_that_did_the_damage_and_not_the_hit_that_read_it(unpack, cli):
    folder = unpack(CURRENT, [MUTATIONS["order of the host load"][:3]])
    case = ROOT / "cases/linear_full/host_load_order.yaml"
    status, output = cli("bisect", case, "--target", f"lightllm:{folder}", "--mode", "normal")
    assert (status, "load from the host" in output) == (1, True), output


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ((TREE, "keya, self.time_id)", "keya, -self.time_id)"), "evictions differ for the device tier"),
        ((INFER_BATCH, "if req.linear_att_cache_len % big_page_token_num != 0:", "if req.linear_att_cache_len % big_page_token_num > 256:"), "checkpoints differ for request r5"),
    ],
    ids=["eviction order", "checkpoint timing"],
)  # fmt: skip
def test_compare_names_a_change(unpack, cli, edit, words):
    case = ROOT / "cases/linear_full/checkpoint_refactor.yaml"
    status, output = cli("compare", f"lightllm:{unpack()}", f"lightllm:{unpack(CURRENT, [edit])}", case)
    assert status == 1
    assert words in output.split("\n\n")[0]


def test_compare_names_a_new_page_layout_that_both_kernels_agree_on(unpack, cli):
    name = "common/basemodel/triton_kernel/linear_att_cpu_cache_copy.py"
    edit = name, "(gpu_start_i // (per_layer_size)) % full_att", "(gpu_start_i // per_layer_size + 1) % full_att"
    case = ROOT / "cases/linear_full/large_bfloat16_state.yaml"
    status, output = cli("compare", f"lightllm:{unpack()}", f"lightllm:{unpack(CURRENT, [edit, edit])}", case)
    assert (status, "the layout has changed" in output.split("\n\n")[0]) == (1, True), output
