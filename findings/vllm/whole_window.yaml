# The device keeps one block of a window of 9 for b, and only that is stored. The connector then asks for two.
format: 1
family: window_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 8, sliding_window: 9, host_pages: 32, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 37]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 37]], max_new_tokens: 1}
