# One prefill rank sends its heads to two decode ranks.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 32
  linear_att_page_block_num: 4
  chunked_prefill_size: 100
  device_tokens: 2048
  pd_kv_page_size: 64
  decode_tp: 2
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 150]], max_new_tokens: 7}
  - submit: {id: b, prompt: [[B, 70]], max_new_tokens: 7, delay: {pd: [3, 0]}}
  - drain
  - submit: {id: again, prompt: [[A, 150]], max_new_tokens: 4, expect: {device: 128}}
