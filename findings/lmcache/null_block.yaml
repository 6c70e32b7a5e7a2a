# One step computes a's four blocks, and only the last has a state. The null block is stored for the others, and b resumes from it.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config:
  kv_connector: LMCacheMPConnector
  block_size: 8
  host_pages: 8
  device_tokens: 200
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 16], [B, 3]], max_new_tokens: 1}
