# Decode loads a up to 62, inside a block, and reserves nothing more for it. b's load takes the rest of the pool, and a
# then needs a block to copy its last one into.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 4, pd_connector: mooncake, prefix_match_unit: 2, num_gpu_blocks_override: 37}
steps:
  - submit: {id: a, prompt: [[A, 63]], max_new_tokens: 1}
  - submit: {id: b, prompt: [[B, 71]], max_new_tokens: 1}
