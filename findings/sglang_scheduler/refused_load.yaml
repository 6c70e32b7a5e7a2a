# d's load from the host is refused, and it resumes from its device hit with no state.
format: 1
family: linear_full
policy: sglang
models: [witness]
modes: [normal]
config: {page_size: 8, mamba_chunk_size: 4, mamba_track_interval: 8, device_tokens: 256, host_pages: 64}
steps:
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 2}
  - drain
  - submit: {id: b, prompt: [[A, 25]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 9]], max_new_tokens: 2}
  - drain
  - submit: {id: d, prompt: [[A, 25]], max_new_tokens: 2, fail: {load: 0}}
