# As bfloat16_state.yaml, at sizes that pass LightLLM's fixed thresholds.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 32
  linear_att_page_block_num: 4
  chunked_prefill_size: 80
  linear_att_ssm_data_type: bfloat16
  device_tokens: 1024
  host_pages: 4
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 343]], max_new_tokens: 8}
  - drain
  - submit: {id: b, prompt: [[A, 343]], max_new_tokens: 8, expect: {device: 320}}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 343]], max_new_tokens: 8, expect: {device: 0, host: 320}}
