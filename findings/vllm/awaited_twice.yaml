# Prefill aborts b while it loads from the host. Mooncake reports b as sent, which frees it, and the load then ends.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, pd_connector: mooncake, mooncake_mode: layerwise, host_pages: 64, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 17]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 17]], max_new_tokens: 1, delay: {prefetch: [6]}}
  - step: 2
  - abort: b
