# a's path goes to the host with no window at its start. b computes one there, c makes that node an inner one, and d needs its
# slots. The node counts as backed up, so the window is dropped. Only the Python tree core shows what it evicts.
format: 1
family: window_full
policy: sglang
models: [witness]
modes: [normal]
config: {page_size: 4, sliding_window: 4, chunked_prefill_size: 32, host_pages: 400, hicache_write_policy: write_back, device_tokens: 400, window_tokens: 24}
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 9]], max_new_tokens: 1}
  - drain
  - submit: {id: c, prompt: [[A, 33]], max_new_tokens: 1}
  - drain
  - submit: {id: d, prompt: [[D, 64]], max_new_tokens: 1}
  - submit: {id: e, prompt: [[E, 64]], max_new_tokens: 1}
