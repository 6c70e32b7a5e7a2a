# The host tier gives up a prompt's first page, and its later ones must then serve nobody.
format: 1
family: linear_full
policy: lightllm
config: {linear_att_hash_page_size: 128, linear_att_page_block_num: 1, device_tokens: 2048, host_pages: 5}
models: [witness]
requires: [host eviction]
steps:
  - submit: {id: long, prompt: [[A, 520]], max_new_tokens: 1}
  - drain
  - submit: {id: pushes, prompt: [[B, 260]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: again, prompt: [[A, 520]], max_new_tokens: 2, expect: {device: 0, host: 0}}
