# By the window's blocks of 4, the scheduler counts on a checkpoint at 20 inside a's last chunk, and does not cut there.
# The recurrent group has blocks of 8 and takes none, so b resumes at 16.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 8, sliding_window: 4, window_block_size: 4, max_num_batched_tokens: 16, prefill_checkpoint_alignment: 1, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 22]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 22]], max_new_tokens: 1}
