# Under write_back with a full host, pages that admission counted as evictable are not, and the scheduler dies.
format: 1
family: window_full
policy: sglang
config: {page_size: 1, sliding_window: 2, hicache_write_policy: write_back, hicache_storage_backend: file, hicache_storage_prefetch_policy: best_effort, prefetch_threshold: 3, chunked_prefill_size: 64, host_pages: 4, overlap_schedule: true, node_order: DDDP, enable_mixed_chunk: true, device_tokens: 55, max_req_total_len: 44, window_tokens: 4}
models: [witness]
modes: [pd]
steps:
  - submit: {id: r5, prompt: [[s5, 40]], max_new_tokens: 1}
  - step: 1
  - evict: device
  - step: 1
  - submit: {id: r6, prompt: [[s5, 40], [s6, 1]], max_new_tokens: 2, fail: {pd: 0}, priority: 1}
  - submit: {id: r7, prompt: [[s7, 39], [s5, 1], [s6, 1]], max_new_tokens: 3, stop_at: 2}
  - step: 1
  - submit: {id: r8, prompt: [[s8, 40]], max_new_tokens: 1}
  - step: 2
  - drain
