# Storage has KV for 128 of b's tokens and no state there. Decode promises them, and the request fails.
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
  - submit: {id: b, prompt: [[A, 130], [B, 20]], max_new_tokens: 4}
