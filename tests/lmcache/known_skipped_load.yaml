# short_table fails a load, which leads to aborted_load.
format: 1
family: window_full
models: [witness]
policy: vllm
modes: [normal]
config: {block_size: 2, sliding_window: 2, window_block_size: 1, host_pages: 64, kv_load_failure_policy: fail, kv_connector: LMCacheMPConnector, connector_hooks: missing_field}
steps:
  - submit: {id: a, prompt: [[A, 20]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 20]], max_new_tokens: 2}
