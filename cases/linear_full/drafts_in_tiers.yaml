# With MTP a request has a state for each draft, so its row is not its state's index. Two rows go through every tier.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 32
  linear_att_page_block_num: 4
  chunked_prefill_size: 100
  device_tokens: 2048
  host_pages: 8
  enable_disk_cache: true
  disk_cache_prompt_limit_length: 0
  mtp_step: 2
models: [witness]
requires: [draft rejection, host restore, disk restore]
steps:
  - submit: {id: a, prompt: [[A, 300]], max_new_tokens: 7, accept: [2, 0, 1]}
  - submit: {id: b, prompt: [[B, 430]], max_new_tokens: 7, accept: [1, 2]}
  - drain
  - submit: {id: b-device, prompt: [[B, 430]], max_new_tokens: 5, accept: [2, 0, 1], expect: {device: 416}}
  - submit: {id: a-device, prompt: [[A, 290]], max_new_tokens: 5, accept: [1, 2], expect: {device: 288}}
  - drain
  - evict: device
  - submit: {id: a-host, prompt: [[A, 300]], max_new_tokens: 5, accept: [2, 0, 1], expect: {device: 0, host: 288}}
  - submit: {id: b-host, prompt: [[B, 430]], max_new_tokens: 5, accept: [1, 2], expect: {device: 0, host: 416}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: b-disk, prompt: [[B, 430]], max_new_tokens: 5, accept: [1, 2], expect: {device: 0, host: 0, storage: 416}}
  - submit: {id: a-disk, prompt: [[A, 300]], max_new_tokens: 5, accept: [2, 0, 1], expect: {device: 0, host: 0, storage: 288}}
