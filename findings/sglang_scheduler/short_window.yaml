# Decode has the first 48 tokens, and b may take 24. It takes 16, since only the 8 tokens before 24 have their window,
# although b's own window comes with the handoff.
format: 1
family: window_full
policy: sglang
config: {page_size: 8, sliding_window: 19}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 42]], max_new_tokens: 3}
  - drain
  - submit: {id: longer, prompt: [[A, 50]], max_new_tokens: 3}
  - drain
  - submit: {id: b, prompt: [[A, 45]], max_new_tokens: 1}
