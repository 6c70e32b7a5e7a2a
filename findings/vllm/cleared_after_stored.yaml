# The two evictions are `reset_prefix_cache(reset_connector=True)`. The next step's events go out in one batch with theirs.
format: 1
family: full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 4, host_pages: 16, kv_connector: SimpleCPUOffloadConnector, enable_kv_cache_events: true}
steps:
  - evict: device
  - evict: host
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 1}
