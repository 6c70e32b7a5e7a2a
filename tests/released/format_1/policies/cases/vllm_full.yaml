format: 1
family: full
policy: vllm
config:
  device_tokens: 512
  host_pages: 32
  max_num_batched_tokens: 16
  batch_max_tokens: null
  max_model_len: 128
  max_num_seqs: 4
  num_speculative_tokens: 1
  pd_kv_page_size: 16
  tp: 1
  decode_tp: null
  dp: 1
  async_scheduling: true
  cuda_graph_bs: [1, 4]
  linear_conv_kernel_dim: 4
  conv_words: [4]
  ssm_words: null
  block_size: 8
  num_gpu_blocks_override: 256
  long_prefill_token_threshold: 12
  prefix_cache_retention_interval: 16
  speculative_method: mtp
  enable_kv_cache_events: true
  kv_connector: null
  kv_connector_extra_config: {}
  blocks_per_chunk: 2
  offload_prompt_only: false
  kv_load_failure_policy: recompute
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, [B, 3]], max_new_tokens: 3}
