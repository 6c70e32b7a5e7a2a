format: 1
family: full
policy: vllm
config:
  block_size: 4
  num_speculative_tokens: 2
  speculative_method: ngram
  kv_load_failure_policy: fail
  prefix_cache_retention_interval: null
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, [B, 3]], max_new_tokens: 3}
