# The second chunk has two blocks. The runner's table still has the draft's block where its checkpoint would go.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 8, max_num_batched_tokens: 16, num_speculative_tokens: 1, prefill_checkpoint_alignment: 1}
steps:
  - submit: {id: a, prompt: [[A, 48]], max_new_tokens: 1}
