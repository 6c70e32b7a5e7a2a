# The host tier is refilled by a request that only shares its big pages, so each checkpoint comes from the tree.
format: 1
family: linear_full
policy: lightllm
config: {linear_att_hash_page_size: 64, linear_att_page_block_num: 2, chunked_prefill_size: 256, device_tokens: 2048, host_pages: 8}
requires: [host restore]
steps:
  - submit: {id: cold, prompt: [[A, 530]], max_new_tokens: 2}
  - drain
  - evict: host
  - submit: {id: shares, prompt: [[A, 530]], max_new_tokens: 2, expect: {device: 512, host: 0}}
  - drain
  - evict: device
  - submit: {id: two-pages, prompt: [[A, 260]], max_new_tokens: 2, expect: {device: 0, host: 256}}
  - submit: {id: three-pages, prompt: [[A, 400]], max_new_tokens: 2, expect: {device: 0, host: 384}}
