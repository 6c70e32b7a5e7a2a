# The second rank's send raises.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 2, pd_connector: mooncake, tp: 2, pd_fault: raise, device_tokens: 64}
steps:
  - submit: {id: a, prompt: [[A, 3]], max_new_tokens: 1, fail: {pd: 1}}
