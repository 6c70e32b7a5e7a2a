# b runs in this pool from a cold start. Its partial hit on a's blocks needs them and a copy of each, so it is never
# admitted.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 16, prefix_match_unit: 2, num_gpu_blocks_override: 9}
steps:
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 65]], max_new_tokens: 1}
