# A cold request is paused, resumes from its own checkpoint, and reports that as a hit.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 256, linear_att_page_block_num: 4, chunked_prefill_size: 512, device_tokens: 8192}
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 300]], max_new_tokens: 8}
  - step: 3
  - pause: a
