# The master chooses between nodes only if there are two. Which one has a prompt is its own affair, so no hit is expected.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 32, linear_att_page_block_num: 8, linear_att_cache_size: 16, chunked_prefill_size: 256,
         device_tokens: 768, pd_kv_page_size: 256, dp: 2}
models: [real]
modes: [pd]
steps:
  - submit: {id: cold, prompt: [[A, 141]], max_new_tokens: 2}
  - drain
  - submit: {id: again, prompt: [[A, 141], [b, 3]], max_new_tokens: 2}
  - drain
  - submit: {id: first of four, prompt: [[A, 141], [c, 5]], max_new_tokens: 2}
  - submit: {id: second of four, prompt: [[D, 21]], max_new_tokens: 2}
  - submit: {id: third of four, prompt: [[A, 141], [e, 2]], max_new_tokens: 2}
  - submit: {id: fourth of four, prompt: [[A, 141], [f, 4]], max_new_tokens: 2}
