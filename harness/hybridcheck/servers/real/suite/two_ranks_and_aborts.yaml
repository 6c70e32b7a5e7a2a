format: 1
family: linear_full
config: {linear_att_hash_page_size: 32, linear_att_page_block_num: 4, linear_att_cache_size: 16, chunked_prefill_size: 128,
         device_tokens: 768, pd_kv_page_size: 128, tp: 2}
models: [real]
requires: [abort]
steps:
  - submit: {id: cold, prompt: [[A, 141]], max_new_tokens: 2}
  - drain
  - submit: {id: cut in decode, prompt: [[A, 128], [b, 3]], max_new_tokens: 40}
  - step: 2
  - abort: cut in decode
  - drain
  - submit: {id: after the abort, prompt: [[A, 128], [c, 2]], max_new_tokens: 3}
