format: 1
family: window_full
policy: sglang
config:
  page_size: 4
  sliding_window: 6
  device_tokens: 512
  host_pages: 64
  mtp_step: 1
  hicache_storage_backend: file
  prefetch_threshold: 4
models: [witness]
modes: [normal, pd]
steps:
  - submit: {id: a, prompt: [[A, 9], {media: cat, length: 6}, [B, 9]], max_new_tokens: 8, lora: x, stop_at: 5, priority: -1, session: chat, accept: [1, 0]}
  - until: {id: a, tokens: 26}
  - rewind: {id: a, tokens: 2}
  - drain
  - close_session: chat
  - flush: device
  - submit: {id: b, prompt: [[C, 20]], max_new_tokens: 3, delay: {offload: [1], backup: [2], prefetch: [1], pd: [1]}, fail: {offload: 1, backup: 1}}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[C, 24]], max_new_tokens: 3, fail: {load: 0, prefetch: 0, pd: 0}}
  - drain
  - evict: host
  - evict: storage
