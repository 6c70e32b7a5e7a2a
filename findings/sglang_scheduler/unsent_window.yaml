# Decode holds window pages from 64 on for a, and is sent them from 128 on. b is then given the page between.
format: 1
family: window_full
policy: sglang
config: {page_size: 64, sliding_window: 32}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 180]], max_new_tokens: 3}
  - drain
  - submit: {id: b, prompt: [[A, 135]], max_new_tokens: 3}
