# A load that fails has already moved the window and the state ahead, so the request must start afresh.
format: 1
family: linear_window_full
policy: sglang
config: {page_size: 16, sliding_window: 16, host_pages: 32, overlap_schedule: true, device_tokens: 1024}
requires: [failed load, host restore]
steps:
  - submit: {id: first, prompt: [[A, 120]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: failing, prompt: [[A, 120]], max_new_tokens: 4, fail: {load: 0}, expect: {device: 0, host: 0}}
  - drain
  - evict: device
  - submit: {id: loading, prompt: [[A, 120]], max_new_tokens: 4, expect: {device: 0, host: 112}}
