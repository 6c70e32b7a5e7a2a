# The decode node has all that b needs, so b's pull names no blocks. It goes in one message with c's.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, pd_connector: mooncake, mooncake_mode: layerwise, device_tokens: 512}
steps:
  - submit: {id: a, prompt: [[A, 17]], max_new_tokens: 2}
  - drain
  - submit: {id: b, prompt: [[A, 17]], max_new_tokens: 2}
  - submit: {id: c, prompt: [[C, 17]], max_new_tokens: 2, delay: {pd: [3]}}
