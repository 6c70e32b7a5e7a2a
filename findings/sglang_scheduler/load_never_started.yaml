# The host has room for 34 of the 36 tokens that were promised. The request fails, and its load is never started.
format: 1
family: full
policy: sglang
config: {page_size: 2, hicache_storage_backend: file, prefetch_threshold: 3, chunked_prefill_size: 64, host_pages: 32, device_tokens: 55}
models: [witness]
modes: [pd]
steps:
  - submit: {id: r3, prompt: [[s3, 36]], max_new_tokens: 1}
  - submit: {id: r4, prompt: [[s0, 1]], max_new_tokens: 1}
  - evict: device
  - evict: storage
  - abort: r4
  - submit: {id: r8, prompt: [[s0, 1], [s1, 5], [s4, 25], {output: r4}], max_new_tokens: 1}
  - submit: {id: r9, prompt: [[s3, 36], {output: r3}], max_new_tokens: 1}
