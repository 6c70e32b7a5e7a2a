# The second chunk would end at 32, one token short of the prompt's end, so it is cut to 31 for the two draft modules.
# The third must stop at the block's edge, and is cut back to nothing in every step.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 16, max_num_batched_tokens: 16, num_speculative_tokens: 2, speculative_method: multi_module_mtp, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 1}
