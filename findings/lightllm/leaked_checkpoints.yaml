# Aborted after its first big checkpoint and before its last.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 256, linear_att_page_block_num: 4, device_tokens: 8192}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 3000]], max_new_tokens: 1}
  - step: 1
  - abort: a
