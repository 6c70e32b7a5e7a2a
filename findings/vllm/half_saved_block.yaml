# The first chunk ends a token short of the first block's end. That block is copied to NIXL's host buffer then, and not
# again when the second chunk fills it, so decode is sent it without position 7.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, max_num_batched_tokens: 7, kv_buffer_device: cpu, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 16]], max_new_tokens: 2}
