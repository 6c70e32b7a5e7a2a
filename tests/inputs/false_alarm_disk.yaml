# LightLLM is not run with this, so it must be skipped there and not blamed.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 256, linear_att_page_block_num: 4, linear_att_cache_size: 16, chunked_prefill_size: 512, pd_kv_page_size: 16, enable_disk_cache: true, host_pages: 32, device_tokens: 2572}
models: [witness]
steps:
  - submit: {id: r1, prompt: [[s0, 2081]], max_new_tokens: 1}
  - drain
  - evict: host
