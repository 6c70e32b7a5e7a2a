# As findings/vllm/uncut_state.yaml. The block with the wrong state then reaches c by way of the host.
format: 1
family: linear_window_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 8, sliding_window: 19, window_block_size: 2, device_tokens: 176, host_pages: 64, prefix_cache_retention_interval: null}
steps:
  - submit: {id: a, prompt: [[A, 11]], max_new_tokens: 1}
  - submit: {id: b, prompt: [[A, 11], [B, 10]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 11], [B, 10]], max_new_tokens: 1}
