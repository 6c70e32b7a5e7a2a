# MTP. A row that held rejected drafts is used again, and a next turn follows a speculative answer.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 4
  chunked_prefill_size: 10
  device_tokens: 128
  running_max_req_size: 2
  mtp_step: 3
requires: [draft rejection, concurrency]
steps:
  - submit: {id: a, prompt: [[A, 30]], max_new_tokens: 12, accept: [3, 0, 2, 1]}
  - submit: {id: b, prompt: [[C, 23]], max_new_tokens: 9, accept: [1]}
  - drain
  - submit: {id: one-left, prompt: [[A, 29]], max_new_tokens: 6, accept: [2], expect: {device: 28}}
  - submit: {id: turn, prompt: [[A, 30], {output: a}, [c, 3]], max_new_tokens: 6, accept: [0], expect: {device: 28}}
