# For every hybrid cache. There is room for everything, so each must hit whatever its `Retains` declares.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 4, linear_att_page_block_num: 4, chunked_prefill_size: 10, device_tokens: 1024}
models: [witness]
steps:
  - submit: {id: cold, prompt: [[A, 39]], max_new_tokens: 6}
  - drain
  - submit: {id: again, prompt: [[A, 39]], max_new_tokens: 2}
  - submit: {id: fork, prompt: [[A, 35], [b, 9]], max_new_tokens: 2}
  - submit: {id: next-turn, prompt: [[A, 39], {output: cold}, [c, 7]], max_new_tokens: 2}
  - drain
  - submit: {id: fork-again, prompt: [[A, 35], [b, 20]], max_new_tokens: 2}
  - drain
  - evict: device
  - submit: {id: flushed, prompt: [[A, 39]], max_new_tokens: 2, expect: {device: 0}}
