# The load of a2 reserves no block for the window of its next chunk. That of b2 then takes all the room that is not reserved.
format: 1
family: window_full
policy: vllm
models: [witness]
config: {block_size: 8, sliding_window: 2, window_block_size: 4, max_num_batched_tokens: 12, host_pages: 64, num_gpu_blocks_override: 20}
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 65]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[B, 57]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: a2, prompt: [[A, 73]], max_new_tokens: 1}
  - submit: {id: b2, prompt: [[B, 65]], max_new_tokens: 1}
