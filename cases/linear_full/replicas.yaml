# One of two DP replicas has all the requests, and the other runs padded batches beside it.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 32
  linear_att_page_block_num: 4
  chunked_prefill_size: 100
  device_tokens: 2048
  host_pages: 8
  dp: 2
models: [witness]
requires: [host restore]
steps:
  - submit: {id: a, prompt: [[A, 300]], max_new_tokens: 7}
  - submit: {id: b, prompt: [[B, 430]], max_new_tokens: 7}
  - drain
  - submit: {id: b-device, prompt: [[B, 430]], max_new_tokens: 5, expect: {device: 416}}
  - submit: {id: a-device, prompt: [[A, 290]], max_new_tokens: 5, expect: {device: 288}}
  - drain
  - evict: device
  - submit: {id: a-host, prompt: [[A, 300]], max_new_tokens: 5, expect: {device: 0, host: 288}}
  - submit: {id: b-host, prompt: [[B, 430]], max_new_tokens: 5, expect: {device: 0, host: 416}}
