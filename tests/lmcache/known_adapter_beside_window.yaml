# LMCache's other_adapter, in a request that also holds a block from before its window.
format: 1
family: deepseek_v4
models: [witness]
policy: vllm
modes: [normal]
config: {compress_ratios: [4, 16], block_size: 16, num_speculative_tokens: 3, speculative_method: multi_module_mtp, host_pages: 32, eviction_policy: arc, nixl_mode: push, prefix_cache_retention_interval: 32, tp: 2, kv_connector_extra_config: {lmcache.mp.mp_transfer_mode: engine_driven, lmcache.mp.autostart.server_args: --separate-object-groups}, kv_connector: LMCacheMPConnector, connector_hooks: missing_field, device_tokens: 241, max_model_len: 162}
steps:
  - submit: {id: r4, prompt: [[s4, 121]], max_new_tokens: 1, accept: [1, 1], priority: -1}
  - until: {id: r4, tokens: 120}
  - submit: {id: r6, prompt: [[s4, 121]], max_new_tokens: 2}
  - submit: {id: r11, prompt: [[s4, 121], {output: r6}, [s11, 20]], max_new_tokens: 1, accept: [2, 0], delay: {offload: [3], backup: [3], prefetch: [3], pd: [3]}, lora: x}
