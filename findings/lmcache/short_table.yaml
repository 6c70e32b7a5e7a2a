# Both loads are skipped. b then has no room to be computed, and c's blocks are never given back.
format: 1
family: window_full
policy: vllm
models: [witness]
modes: [normal]
config:
  kv_connector: LMCacheMPConnector
  block_size: 2
  sliding_window: 3
  window_block_size: 1
  max_num_batched_tokens: 24
  host_pages: 64
  num_gpu_blocks_override: 47
steps:
  - submit: {id: a, prompt: [[A, 30]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 30]], max_new_tokens: 2}
  - submit: {id: c, prompt: [[A, 30]], max_new_tokens: 2}
