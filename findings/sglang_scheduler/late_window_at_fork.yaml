# a's path goes to the host with no window at 44. b computes one there, and only its own last page is written through.
format: 1
family: window_full
policy: sglang
models: [witness]
modes: [normal]
config: {page_size: 4, sliding_window: 2, chunked_prefill_size: 64, host_pages: 256, device_tokens: 512}
steps:
  - submit: {id: a, prompt: [[A, 52]], max_new_tokens: 3}
  - submit: {id: b, prompt: [[A, 47], [B, 1]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 47], [B, 1]], max_new_tokens: 1}
