# b is aborted while it loads, and LMCache reports it as sent at once. Its blocks are freed under the load.
format: 1
family: full
policy: vllm
models: [witness]
modes: [normal]
config:
  kv_connector: LMCacheMPConnector
  block_size: 8
  host_pages: 8
  device_tokens: 200
steps:
  - submit: {id: a, prompt: [[A, 17]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 17]], max_new_tokens: 1, delay: {prefetch: [6]}}
  - step: 3
  - abort: b
