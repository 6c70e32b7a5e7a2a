# c is given a block of a's that is still to be stored. The runner zeroes it before it waits for the store.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 4, prefix_match_unit: 2, prefix_cache_retention_interval: null, host_pages: 32, device_tokens: 71}
steps:
  - submit: {id: a, prompt: [[A, 35]], max_new_tokens: 1}
  - submit: {id: b, prompt: [[A, 35]], max_new_tokens: 1}
  - submit: {id: c, prompt: [[C, 65]], max_new_tokens: 1}
