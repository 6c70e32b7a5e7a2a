# With two draft modules a block's key covers two more tokens. Prefill stops a token short, so its first window block has
# none. The window's lookup is bounded only by the prompt's length, and the engine dies.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, sliding_window: 8, window_block_size: 4, num_speculative_tokens: 2, speculative_method: multi_module_mtp, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 6]], max_new_tokens: 1}
