# The tail page is padded to 8,192 indexes, and the buffer has max_req_total_len + 1024.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 512, linear_att_page_block_num: 8, max_req_total_len: 6000, host_pages: 4}
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 5900]], max_new_tokens: 1}
