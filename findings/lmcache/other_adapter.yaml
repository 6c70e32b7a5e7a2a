# b has a's tokens under a LoRA adapter, and is given the KV that a computed without one.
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
  - submit: {id: b, prompt: [[A, 17]], max_new_tokens: 1, lora: x}
