# b's hit of 16 is given the block of positions 10 and 11, which the load skips. c is given that block as part of its hit.
format: 1
family: window_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 2, sliding_window: 5, num_speculative_tokens: 2, speculative_method: multi_module_mtp, prefix_cache_retention_interval: null, host_pages: 64, kv_connector: SimpleCPUOffloadConnector}
steps:
  - submit: {id: a, prompt: [[A, 19]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 19]], max_new_tokens: 1}
  - drain
  - submit: {id: c, prompt: [[A, 16], [C, 3]], max_new_tokens: 1}
