# The failed transfers leave the prefill node's pool nearly full. One of d's states is being stored as its hash moves.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [pd]
config:
  kv_connector: SimpleCPUOffloadConnector
  block_size: 16
  sliding_window: 2
  window_block_size: 2
  max_num_batched_tokens: 16
  prefix_cache_retention_interval: null
  offload_prompt_only: false
  host_pages: 32
  device_tokens: 360
  num_gpu_blocks_override: 59
steps:
  - submit: {id: a, prompt: [[A, 19]], max_new_tokens: 1, fail: {pd: 0}}
  - until: {id: a, tokens: 31}
  - submit: {id: b, prompt: [[B, 63]], max_new_tokens: 1, fail: {pd: 0}}
  - until: {id: b, tokens: 63}
  - submit: {id: c, prompt: [[B, 58]], max_new_tokens: 1}
  - step: 2
  - submit: {id: d, prompt: [[D, 79]], max_new_tokens: 1, delay: {offload: [3]}}
