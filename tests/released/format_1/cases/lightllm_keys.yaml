format: 1
family: linear_full
config:
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 4
  linear_att_cache_size: 2
  linear_att_ssm_data_type: float32
  disable_linear_att_small_page_cpu_cache: false
  host_pages: 8
  enable_disk_cache: true
  cpu_cache_min_load_tokens: 1
  cpu_cache_min_prompt_tokens: 0
  disk_cache_prompt_limit_length: 0
  token_hash_list_size: 64
steps:
  - submit: {id: a, prompt: [[A, 39]], max_new_tokens: 4}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 39]], max_new_tokens: 4, expect: {host: 36}}
