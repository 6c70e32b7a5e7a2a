format: 1
family: linear_full
policy: lightllm
config:
  device_tokens: 512
  host_pages: 32
  chunked_prefill_size: 16
  batch_max_tokens: 32
  max_req_total_len: 128
  running_max_req_size: 4
  mtp_step: 1
  pd_kv_page_size: 16
  tp: 2
  decode_tp: 1
  dp: 2
  overlap_schedule: true
  cuda_graph_bs: [1, 4]
  linear_conv_kernel_dim: 3
  conv_words: [2, 3]
  ssm_words: 3
  enable_disk_cache: true
  cpu_cache_min_load_tokens: 1
  cpu_cache_min_prompt_tokens: 0
  disk_cache_prompt_limit_length: 0
  token_hash_list_size: 2048
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 2
  linear_att_cache_size: 8
  linear_att_ssm_data_type: bfloat16
  disable_linear_att_small_page_cpu_cache: false
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, [B, 3]], max_new_tokens: 3}
