# One of a's sends fails.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, pd_connector: mooncake, mooncake_mode: layerwise, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 1, fail: {pd: 0}}
