# DP has its own code for drafts, which pads them too.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 32
  linear_att_page_block_num: 4
  chunked_prefill_size: 100
  device_tokens: 2048
  dp: 2
  mtp_step: 2
models: [witness]
requires: [draft rejection]
steps:
  - submit: {id: a, prompt: [[A, 300]], max_new_tokens: 7, accept: [2, 0, 1]}
  - submit: {id: b, prompt: [[B, 430]], max_new_tokens: 7, accept: [1, 2]}
  - drain
  - submit: {id: b-device, prompt: [[B, 430]], max_new_tokens: 5, accept: [2, 0, 1], expect: {device: 416}}
  - submit: {id: a-device, prompt: [[A, 290]], max_new_tokens: 5, accept: [1, 2], expect: {device: 288}}
