# b and c resume from one partial hit in one step. c is given a copy of b's copy, and both are made at once.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 8, prefix_match_unit: 2, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 3]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 2], [B, 15]], max_new_tokens: 1}
  - submit: {id: c, prompt: [[A, 2], [B, 15]], max_new_tokens: 1}
