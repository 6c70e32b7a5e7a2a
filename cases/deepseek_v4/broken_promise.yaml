# The decode worker promises three pages from storage, and they vanish while it fetches them. It computes them itself.
format: 1
family: deepseek_v4
policy: sglang
config: {device_tokens: 4096, host_pages: 32, hicache_storage_backend: file}
modes: [pd]
requires: [broken promise]
steps:
  - submit: {id: a, prompt: [[A, 1100]], max_new_tokens: 6}
  - drain
  - evict: device
  - evict: host
  - submit: {id: b, prompt: [[A, 1100]], max_new_tokens: 6, delay: {prefetch: [2]}, expect_decode: {storage: 0}}
  - step: 1
  - lose_storage: key
