# A host load brings seven checkpoints at once, and each must go to its own page's end.
format: 1
family: linear_full
policy: lightllm
config: {linear_att_hash_page_size: 128, linear_att_page_block_num: 1, chunked_prefill_size: 224, device_tokens: 1683, host_pages: 8}
models: [witness]
requires: [host restore]
steps:
  - submit: {id: cold, prompt: [[A, 960]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: loads, prompt: [[A, 960]], max_new_tokens: 1, expect: {device: 0, host: 896}}
  - submit: {id: beside, prompt: [[A, 960]], max_new_tokens: 1}
  - drain
  - submit: {id: third-page, prompt: [[A, 400]], max_new_tokens: 1, expect: {device: 384}}
