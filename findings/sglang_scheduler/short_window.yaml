# Decode has a's first 40 tokens, and b may take 24. It takes 16, since only 8 before that have their window.
format: 1
family: window_full
policy: sglang
config: {page_size: 8, sliding_window: 19}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 42]], max_new_tokens: 3}
  - drain
  - submit: {id: b, prompt: [[A, 45]], max_new_tokens: 1, expect_decode: {device: 24}}
