# The pool holds a, but not while its last chunk's store keeps the blocks that have left its windows.
format: 1
family: deepseek_v4
policy: vllm
models: [witness]
modes: [normal]
config:
  kv_connector: MooncakeStoreConnector
  compress_ratios: [2, 8]
  block_size: 8
  sliding_window: 8
  max_num_batched_tokens: 7
  offload_prompt_only: false
  host_pages: 8
  device_tokens: 306
  num_gpu_blocks_override: 18
steps:
  - submit: {id: a, prompt: [[A, 22]], max_new_tokens: 1}
