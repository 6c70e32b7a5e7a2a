# vLLM's half_saved_block, in a block that the prefill node has loaded and not computed.
format: 1
family: window_full
models: [witness]
policy: vllm
modes: [pd]
config: {block_size: 4, sliding_window: 4, max_num_batched_tokens: 16, num_speculative_tokens: 2, speculative_method: multi_module_mtp, host_pages: 32, kv_buffer_device: cpu, kv_connector: LMCacheMPConnector, connector_hooks: missing_field}
steps:
  - submit: {id: r0, prompt: [[s0, 36]], max_new_tokens: 14}
  - until: {id: r0, tokens: 1}
  - step: 1
  - flush: device
  - submit: {id: r1, prompt: [[s0, 36]], max_new_tokens: 9}
