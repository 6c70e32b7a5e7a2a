# The flush drops a step in flight. r1 then resumes from a stored null block, so its tokens are not that step's.
format: 1
family: linear_full
config: {block_size: 4, num_speculative_tokens: 1, async_scheduling: true, host_pages: 2, blocks_per_chunk: 2, prefix_cache_retention_interval: null, kv_connector: LMCacheMPConnector, connector_hooks: missing_field, device_tokens: 67}
models: [witness]
policy: vllm
steps:
  - submit: {id: r1, prompt: [[s0, 24], [r0, 5]], max_new_tokens: 9}
  - until: {id: r1, tokens: 37}
  - flush: device
