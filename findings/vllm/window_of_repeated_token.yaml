# Decode computes the last prompt token again, and has no block for the oldest position of its window.
format: 1
family: window_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, sliding_window: 12, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 19]], max_new_tokens: 2}
