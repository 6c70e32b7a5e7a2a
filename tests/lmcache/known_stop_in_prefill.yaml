# vLLM's stopped_in_prefill fails a load, which leads to LMCache's aborted_load.
format: 1
family: window_full
models: [witness]
policy: vllm
modes: [pd]
config: {block_size: 2, host_pages: 32, kv_load_failure_policy: fail, pd_connector: mooncake, kv_connector: LMCacheMPConnector, connector_hooks: missing_field}
steps:
  - submit: {id: r0, prompt: [[s0, 39]], max_new_tokens: 2, stop_at: 1}
