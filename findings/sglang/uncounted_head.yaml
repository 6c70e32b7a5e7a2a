# The first page is used twice, so it should be on the host.
format: 1
family: deepseek_v4
config: {hicache_write_policy: write_through_selective, device_tokens: 4096, host_pages: 32}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 512]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 300]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 300]], max_new_tokens: 1, expect: {host: 256}}
