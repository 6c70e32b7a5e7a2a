# With pages of one, decode admits without counting its window pool, and then fails the request.
format: 1
family: window_full
policy: sglang
config: {page_size: 1, sliding_window: 2, chunked_prefill_size: 32, device_tokens: 82, window_tokens: 4}
models: [witness]
modes: [pd]
steps:
  - submit: {id: r0, prompt: [[s0, 32]], max_new_tokens: 1}
  - submit: {id: r1, prompt: [[s1, 31]], max_new_tokens: 1}
  - submit: {id: r2, prompt: [[s1, 31]], max_new_tokens: 1}
