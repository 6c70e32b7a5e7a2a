# The GPU still has the whole prompt when it is read from the disk again.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 256, linear_att_page_block_num: 4, device_tokens: 8192, host_pages: 8, enable_disk_cache: true}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 3000]], max_new_tokens: 1}
  - drain
  - evict: host
  - submit: {id: b, prompt: [[A, 3000]], max_new_tokens: 1}
