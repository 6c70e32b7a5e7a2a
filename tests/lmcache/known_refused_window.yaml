# vLLM's uncut_state. Without window_block_size, LMCache refuses this window, so the excuse must need no replay.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [normal]
config:
  {kv_connector: LMCacheMPConnector, connector_hooks: missing_field, block_size: 16, window_block_size: 2, sliding_window: 8,
   max_num_batched_tokens: 31, host_pages: 32, device_tokens: 512, prefix_cache_retention_interval: null}
steps:
  - submit: {id: a, prompt: [[A, 40]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 40]], max_new_tokens: 1}
