# Each request queues both of the pages that they share, and the queue has room for one and a third such groups.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 64, linear_att_page_block_num: 1, device_tokens: 1024, host_pages: 2, enable_disk_cache: true, disk_cache_prompt_limit_length: 0}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 130]], max_new_tokens: 1}
  - submit: {id: b, prompt: [[A, 130]], max_new_tokens: 1}
