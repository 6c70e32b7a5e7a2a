# vLLM's unreserved_window, on a prefill node.
format: 1
family: window_full
models: [witness]
policy: vllm
modes: [pd]
config: {block_size: 2, sliding_window: 3, window_block_size: 1, max_num_batched_tokens: 24, host_pages: 570, prefix_cache_retention_interval: null, pd_fault: raise, kv_connector: LMCacheMPConnector, connector_hooks: missing_field, device_tokens: 1031, num_gpu_blocks_override: 71}
steps:
  - submit: {id: r15, prompt: [{media: x, length: 8}, [s0, 35], [s2, 1]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: r16, prompt: [{media: x, length: 8}, [s0, 30], {stream: s0, length: 1, start: 39}, {stream: s0, length: 1, start: 38}, [s0, 3], [s2, 1]], max_new_tokens: 1}
  - submit: {id: r17, prompt: [{media: x, length: 8}, [s0, 30], [lookalike, 1], [s0, 4], [s2, 1]], max_new_tokens: 1}
  - submit: {id: r18, prompt: [{media: x, length: 8}, [s0, 30], {stream: s0, length: 2, start: 16}, [s0, 3], [s2, 1]], max_new_tokens: 1}
