# a's first token is its stop token. Prefill takes that for an abort and sends nothing, so the request fails on decode.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 16, pd_connector: mooncake, kv_load_failure_policy: fail, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 20]], max_new_tokens: 4, stop_at: 1}
