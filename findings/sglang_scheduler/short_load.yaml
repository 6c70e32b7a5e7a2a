# Decode promises 8 tokens that are on its host, and loads under 10 are refused.
format: 1
family: full
policy: sglang
config: {page_size: 1, device_tokens: 1024, host_pages: 2048}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 8]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 20]], max_new_tokens: 2}
