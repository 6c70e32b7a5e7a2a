# The state at 256 comes from storage after the handoff, and overwrites the state that prefill sent.
format: 1
family: linear_full
policy: sglang
config: {page_size: 64, device_tokens: 2048, host_pages: 64, hicache_storage_backend: file, prefetch_threshold: 64}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 250]], max_new_tokens: 10}
  - drain
  - evict: device
  - evict: host
  - submit: {id: b, prompt: [[A, 250], {output: a}, [B, 20]], max_new_tokens: 4, delay: {prefetch: [9]}}
