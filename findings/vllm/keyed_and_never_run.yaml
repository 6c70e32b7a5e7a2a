# The pool is full, so a is preempted for b after its third chunk was keyed. That chunk never runs, and a then hits it.
format: 1
family: full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 4, max_num_batched_tokens: 12, long_prefill_token_threshold: 8, num_gpu_blocks_override: 9, max_model_len: 29}
steps:
  - submit: {id: a, prompt: [[A, 28]], max_new_tokens: 1, priority: 1}
  - step: 1
  - submit: {id: b, prompt: [[B, 4]], max_new_tokens: 2}
