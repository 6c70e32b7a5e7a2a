format: 1
family: linear_full
config: {linear_att_hash_page_size: 32, linear_att_page_block_num: 4, linear_att_cache_size: 16, chunked_prefill_size: 128,
         device_tokens: 768, mtp_step: 2}
models: [real]
modes: [normal]
steps:
  - submit: {id: cold, prompt: [[A, 141]], max_new_tokens: 3}
  - drain
  - submit: {id: first of two, prompt: [[A, 128], [b, 2]], max_new_tokens: 5}
  - submit: {id: second of two, prompt: [[C, 21]], max_new_tokens: 5}
