# After a reset of the host, a running request stores from its first chunk again. By then its early window blocks have
# been freed and handed out anew, and the connector still has their numbers.
format: 1
family: linear_window_full
policy: vllm
config: {block_size: 8, sliding_window: 8, window_block_size: 4, host_pages: 78, prefix_cache_retention_interval: 16, device_tokens: 503}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 16]], max_new_tokens: 2}
  - step: 2
  - evict: host
