# Every file has a flipped bit, so b is computed again. That repairs the first file, which c reads alone.
format: 1
family: mla
policy: sglang
config: {device_tokens: 1024, host_pages: 16, hicache_storage_backend: file, prefetch_threshold: 64,
         hicache_mem_layout: page_first_direct}
requires: [damaged file, disk restore]
steps:
  - submit: {id: a, prompt: [[A, 400]], max_new_tokens: 6}
  - drain
  - damage_storage: 12345
  - evict: device
  - evict: host
  - submit: {id: b, prompt: [[A, 400]], max_new_tokens: 6, expect: {storage: 0}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: c, prompt: [[A, 100]], max_new_tokens: 6, expect: {storage: 64}}
