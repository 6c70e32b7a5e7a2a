# c hits the prefix that b is still loading from the host, and prefill sends it at once.
format: 1
family: full
policy: sglang
models: [witness]
modes: [pd]
config: {device_tokens: 256, host_pages: 64, page_size: 16, disaggregation_decode_enable_radix_cache: false}
steps:
  - submit: {id: a, prompt: [[A, 17]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 17]], max_new_tokens: 2}
  - submit: {id: c, prompt: [[A, 17]], max_new_tokens: 2}
