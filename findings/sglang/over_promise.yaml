# With one sidecar's files gone, storage still says that it can add 1,024 tokens, and then restores none.
format: 1
family: deepseek_v4
config: {device_tokens: 4096, host_pages: 32, hicache_storage_backend: file}
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 1100]], max_new_tokens: 1}
  - drain
  - evict: device
  - evict: host
  - lose_storage: c4
  - submit: {id: b, prompt: [[A, 1100]], max_new_tokens: 4, expect: {device: 0, host: 0, storage: 0}}
