format: 1
family: deepseek_v4
config:
  page_size: 8
  sliding_window: 4
  compress_ratios: [2, 8]
  device_tokens: 256
  window_tokens: 128
  host_pages: 16
  chunked_prefill_size: 16
  batch_max_tokens: 32
  max_req_total_len: 128
  running_max_req_size: 4
  mtp_step: 2
  pd_kv_page_size: 16
  hicache_write_policy: write_through
  hicache_storage_backend: file
  hicache_storage_prefetch_policy: wait_complete
  prefetch_threshold: 8
  anchored_walk: decode
models: [witness, real]
modes: [normal, pd]
requires: [device hit]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4, accept: [1, 0], delay: {offload: [1], pd: [2, 0]}}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, {tokens: [1, 2]}], max_new_tokens: 4, expect: {device: 32, host: 0, storage: 0}, expect_decode: {host: 0}}
  - drain
  - submit: {id: c, prompt: [[A, 40]], max_new_tokens: 9, namespace: other, fail: {backup: 0}}
  - step: 2
  - pause: c
  - abort: c
  - drain
  - evict: device
  - damage_storage: 7
  - lose_storage: c4
