# The prefill node's write fails. It tells nobody, and the decode node waits for ever.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, nixl_mode: push, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 20]], max_new_tokens: 2, fail: {pd: 0}}
