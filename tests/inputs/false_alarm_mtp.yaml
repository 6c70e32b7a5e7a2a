# LightLLM is not run with this, so it must be skipped there and not blamed.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 32, linear_att_page_block_num: 4, linear_att_cache_size: 16, chunked_prefill_size: 512, pd_kv_page_size: 512, host_pages: 4, mtp_step: 2, device_tokens: 306}
models: [witness]
steps:
  - submit: {id: r0, prompt: [[s0, 33]], max_new_tokens: 1}
