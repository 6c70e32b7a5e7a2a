# Files with a flipped bit are restored as a hit, and the request decodes from them.
format: 1
family: deepseek_v4
config: {device_tokens: 4096, host_pages: 32, hicache_storage_backend: file}
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 1100]], max_new_tokens: 1}
  - drain
  - evict: device
  - evict: host
  - damage_storage: 0
  - submit: {id: b, prompt: [[A, 1100]], max_new_tokens: 4}
