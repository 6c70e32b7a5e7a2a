# a leaves more cached blocks than the host has room for. The steps of b begin the stores, each of which evicts the last.
format: 1
family: full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 4, device_tokens: 64, host_pages: 4, kv_connector: SimpleCPUOffloadConnector, kv_connector_extra_config: {lazy_offload: true}}
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[B, 9]], max_new_tokens: 4}
