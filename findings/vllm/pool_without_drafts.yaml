# vLLM starts with this pool, since it holds one request of the longest length. Decode admits a pull only with one more
# block for drafts, so a waits for ever.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 16, num_speculative_tokens: 3, max_model_len: 32, num_gpu_blocks_override: 3}
steps:
  - submit: {id: a, prompt: [[A, 20]], max_new_tokens: 2}
