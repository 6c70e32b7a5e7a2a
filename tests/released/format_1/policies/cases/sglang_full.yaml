format: 1
family: full
policy: sglang
config:
  device_tokens: 512
  host_pages: 32
  chunked_prefill_size: 16
  batch_max_tokens: null
  max_req_total_len: 128
  running_max_req_size: 4
  mtp_step: 0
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
  enable_mixed_chunk: true
  enable_kv_cache_events: true
  disaggregation_decode_enable_radix_cache: false
  lift_decode_radix_refusal: true
  node_order: DDDP
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, [B, 3]], max_new_tokens: 3}
