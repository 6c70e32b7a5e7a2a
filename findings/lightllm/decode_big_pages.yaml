# The prompt has a whole big page, whose checkpoint stays on the prefill node.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 64, linear_att_page_block_num: 2, chunked_prefill_size: 512, device_tokens: 2048}
models: [real]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 300]], max_new_tokens: 2}
