# A bfloat16 SSM cache halves every checkpoint, host page tail and state page.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 4
  chunked_prefill_size: 10
  linear_att_ssm_data_type: bfloat16
  device_tokens: 128
  host_pages: 4
  cpu_cache_min_load_tokens: 1
  cpu_cache_min_prompt_tokens: 0
models: [witness]  # rounding the real model's state moves its logits by more than most tokens lead
steps:
  - submit: {id: a, prompt: [[A, 43]], max_new_tokens: 8}
  - drain
  - submit: {id: b, prompt: [[A, 43]], max_new_tokens: 8, expect: {device: 40}}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 43]], max_new_tokens: 8, expect: {device: 0, host: 40}}
