# MLA's KV is the same on each rank, so only the first stores it. The draft model's is sharded, and is stored with it.
# b's second rank then restores the first one's heads.
format: 1
family: mla
policy: sglang
models: [witness]
modes: [normal]
config:
  {page_size: 8, tp: 2, mtp_step: 1, speculative_algorithm: EAGLE, device_tokens: 160, host_pages: 32,
   hicache_storage_backend: file, prefetch_threshold: 8}
steps:
  - submit: {id: a, prompt: [[A, 17]], max_new_tokens: 1}
  - drain
  - evict: device
  - evict: host
  - submit: {id: b, prompt: [[A, 18]], max_new_tokens: 1}
