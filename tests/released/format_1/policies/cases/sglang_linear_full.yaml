format: 1
family: linear_full
policy: sglang
config:
  device_tokens: 512
  host_pages: 32
  chunked_prefill_size: 16
  batch_max_tokens: null
  max_req_total_len: 128
  running_max_req_size: 4
  mtp_step: 1
  pd_kv_page_size: 16
  tp: 1
  decode_tp: null
  dp: 1
  overlap_schedule: true
  cuda_graph_bs: [1, 4]
  linear_conv_kernel_dim: 4
  conv_words: [4]
  ssm_words: null
  page_size: 8
  hicache_write_policy: write_back
  hicache_storage_backend: file
  hicache_storage_prefetch_policy: best_effort
  prefetch_threshold: 8
  anchored_walk: always
  enable_mixed_chunk: false
  enable_kv_cache_events: true
  disaggregation_decode_enable_radix_cache: true
  lift_decode_radix_refusal: false
  node_order: PD
  max_mamba_cache_size: 32
  mamba_ssm_dtype: bfloat16
  mamba_radix_cache_strategy: extra_buffer_lazy
  hybrid_cache_checkpoints_level: 3
  mamba_track_interval: 8
  mamba_chunk_size: 4
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, [B, 3]], max_new_tokens: 3}
