# On the decode node b's attention hit ends inside a block, and its window's hit is shorter.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 4, sliding_window: 6, window_block_size: 2, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 20]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 20]], max_new_tokens: 1}
