"""What is known of each engine's repository: the heart of its cache, and what has nothing to do with it.

`check` requires every change to run, unless it is listed here as unrelated and no run imports it.
"""


def _under(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{name}" for name in names.split())


IN_ANY_REPOSITORY = (
    *(".*", "assets", "benchmark", "benchmarks", "demos", "docker", "docs", "docs_*", "examples", "requirements"),
    *("scripts", "test", "tests", "tools", "unit_tests", "*/benchmark", "*/benchmarks", "*/test", "*/tests"),
)

LIGHTLLM_CACHE = (
    *_under(
        "lightllm/server", "router multi_level_kv_cache httpserver_for_pd_master httpserver/pd_loop.py pd_io_struct.py"
    ),
    *_under(
        "lightllm/server/core/objs", "req.py shm_req_manager.py shm_objs_io_buffer.py token_chunck_hash_list.py pd_*"
    ),
    *_under("lightllm/common", "*cache* attention_state kv_trans_kernel req_manager* basemodel/attention/linear"),
    *_under("lightllm/common/basemodel/triton_kernel", "*copy* *kv_cache* kv_move.py mtp_utils.py gen_mtp*"),
    "lightllm/utils/kv_cache_utils.py",
)

SGLANG_CACHE = (
    *_under("python/sglang/srt", "mem_cache disaggregation model_executor/pool_configurator.py"),
    *_under("python/sglang/srt/managers", "cache_controller.py req.py schedule*"),
    "python/sglang/srt/layers/attention/hybrid_linear_attn_backend.py",  # which plans the snapshots
)

VLLM_CACHE = (
    *_under("vllm/v1", "core kv_cache_interface.py request.py kv_offload attention/backends/gdn_attn.py"),
    *_under("vllm/v1/worker", "gpu mamba_utils.py"),
    *_under("vllm/distributed/kv_transfer/kv_connector/v1", "offloading offloading_connector.py nixl mooncake"),
)

LIGHTLLM_UNRELATED = (
    *IN_ANY_REPOSITORY,
    *("format_out", "skills", "lightllm/models"),
    *_under("lightllm/common", "all_kernel_configs quantization"),
    *_under("lightllm/server", "audioserver visualserver metrics build_prompt.py tokenizer.py *_parser.py"),
    *_under("lightllm/server", "api_anthropic.py api_models.py api_openai.py api_responses.py api_tgi.py"),
)
SGLANG_UNRELATED = (
    *IN_ANY_REPOSITORY,
    *("3rdparty", "python/*.toml"),
    *_under("python/sglang", "cli lang multimodal_gen"),
    *_under("python/sglang/srt", "autotune_configs constrained debug_utils entrypoints eplb function_call"),
    *_under("python/sglang/srt", "layers/moe layers/quantization model_loader models multimodal parser tokenizer"),
)
VLLM_UNRELATED = (
    *IN_ANY_REPOSITORY,
    *_under("csrc", "moe quantization"),
    *_under("vllm", "assets entrypoints models multimodal parser reasoning renderers tokenizers tool_parsers"),
    *_under("vllm", "transformers_utils usage v1/structured_output"),
    *_under("vllm/model_executor", "layers/fused_moe layers/quantization model_loader models"),
)
