# While a's last page is on its way, the prefill worker runs four more passes, and a's first token is overwritten.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 256, linear_att_page_block_num: 4, chunked_prefill_size: 512, device_tokens: 8192}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 100]], max_new_tokens: 4, delay: {pd: [5]}}
  - step: 1
  - submit: {id: b, prompt: [[B, 3000]], max_new_tokens: 1}
