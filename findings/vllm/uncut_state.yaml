# a leaves a state at 8. b resumes there, and its one chunk passes 16, whose block is cached all the same.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 8, sliding_window: 19, window_block_size: 2, device_tokens: 176}
steps:
  - submit: {id: a, prompt: [[A, 11]], max_new_tokens: 1}
  - submit: {id: b, prompt: [[A, 11], [B, 10]], max_new_tokens: 1}
