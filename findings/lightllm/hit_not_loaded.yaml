# The host has 64 tokens more than the device. That is too few to load, but they are reported.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 64, linear_att_page_block_num: 16, device_tokens: 8192, host_pages: 4}
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 1100]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 1100]], max_new_tokens: 1}
  - drain
  - submit: {id: c, prompt: [[A, 1100]], max_new_tokens: 1, expect: {device: 1024, host: 0}}
