# Prefill preempts a between two of its chunks, as it would in a full pool.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, pd_connector: mooncake, mooncake_mode: layerwise, max_num_batched_tokens: 8, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 24]], max_new_tokens: 1}
  - until: {id: a, tokens: 8}
  - pause: a
