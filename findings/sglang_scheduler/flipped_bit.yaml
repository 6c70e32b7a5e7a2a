# b is restored from files in which a bit has been flipped.
format: 1
family: full
policy: sglang
config: {page_size: 8, device_tokens: 256, host_pages: 64, hicache_storage_backend: file, prefetch_threshold: 8}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 41]], max_new_tokens: 1}
  - drain
  - evict: device
  - evict: host
  - damage_storage: 0
  - submit: {id: b, prompt: [[A, 41]], max_new_tokens: 2}
