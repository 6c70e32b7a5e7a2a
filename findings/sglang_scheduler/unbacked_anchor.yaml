# b computes its last page again, so that page is on the device and not on the host. c's hit ends there, and storage has the rest.
format: 1
family: full
policy: sglang
config: {page_size: 4, device_tokens: 256, host_pages: 64, hicache_write_policy: write_back, hicache_storage_backend: file, prefetch_threshold: 4}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 41]], max_new_tokens: 1}
  - drain
  - evict: device
  - evict: host
  - submit: {id: b, prompt: [[A, 16]], max_new_tokens: 1}
  - drain
  - submit: {id: c, prompt: [[A, 41]], max_new_tokens: 1}
