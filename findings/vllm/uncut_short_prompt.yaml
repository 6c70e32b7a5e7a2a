# With three draft modules prefill should stop two tokens short, and computes all of a prompt that has no more. Decode
# then repeats the last token, on a state that has already taken it in.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 16, num_speculative_tokens: 3, speculative_method: multi_module_mtp, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 2]], max_new_tokens: 2}
