# Two prefill ranks send their heads to one decode rank.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 32
  linear_att_page_block_num: 4
  chunked_prefill_size: 100
  device_tokens: 2048
  pd_kv_page_size: 64
  mtp_step: 1
  tp: 2
  decode_tp: 1
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 150]], max_new_tokens: 7, accept: [1, 0]}
  - submit: {id: b, prompt: [[B, 70]], max_new_tokens: 7, accept: [1, 0], delay: {pd: [3, 0]}}
  - drain
  - submit: {id: again, prompt: [[A, 150]], max_new_tokens: 4, expect: {device: 128}}
