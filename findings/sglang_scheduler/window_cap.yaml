# With no radix cache, decode's window pool is sized for a window of each request. With pages of one token it takes
# window slots for all of a prompt, so it refuses any that is longer than that pool.
format: 1
family: window_full
policy: sglang
config: {page_size: 1, sliding_window: 2, device_tokens: 64, disaggregation_decode_enable_radix_cache: false}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 16]], max_new_tokens: 1}
