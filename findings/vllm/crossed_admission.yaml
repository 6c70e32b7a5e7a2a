# Decode takes blocks for c. Prefill waits for c's load from the host, and meanwhile finishes d and e, whose blocks it
# holds for decode. Neither node then has room for what the other waits for.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [pd]
config:
  {block_size: 4, host_pages: 32, kv_load_failure_policy: fail, pd_connector: mooncake, prefix_match_unit: 2,
   device_tokens: 58}
steps:
  - submit: {id: a, prompt: [[A, 13], [Y, 1]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 13]], max_new_tokens: 1}
  - submit: {id: c, prompt: [[A, 13], [C, 30]], max_new_tokens: 4, delay: {prefetch: [3]}}
  - evict: device
  - submit: {id: d, prompt: [[A, 13], [C, 30], {output: c}], max_new_tokens: 1}
  - submit: {id: e, prompt: [[A, 13]], max_new_tokens: 1}
