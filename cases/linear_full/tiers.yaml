# One prompt, restored from each tier in turn. A big page and a host page are 16 tokens.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 4
  chunked_prefill_size: 10
  device_tokens: 256
  host_pages: 8
  enable_disk_cache: true
  cpu_cache_min_load_tokens: 1
  cpu_cache_min_prompt_tokens: 0
  disk_cache_prompt_limit_length: 0
requires: [host restore, disk restore, damaged file, failed transfer]
steps:
  - submit: {id: cold, prompt: [[A, 59]], max_new_tokens: 4, delay: {offload: [3]}}
  - drain
  - evict: device
  - submit: {id: host, prompt: [[A, 59]], max_new_tokens: 4, expect: {device: 0, host: 56, storage: 0}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: unreadable, prompt: [[A, 17]], max_new_tokens: 4, fail: {prefetch: 0}, expect: {storage: 0}}
  - drain
  - submit: {id: longer, prompt: [[A, 33]], max_new_tokens: 4, expect: {device: 16, host: 0, storage: 16}}
  - drain
  - evict: device
  - submit: {id: short, prompt: [[A, 17]], max_new_tokens: 4, expect: {device: 0, host: 16, storage: 0}}
  - drain
  - submit: {id: all-three, prompt: [[A, 59]], max_new_tokens: 4, expect: {device: 16, host: 16, storage: 24}}
  - drain
  - submit: {id: stranger, prompt: [[A, 59]], max_new_tokens: 4, namespace: other, expect: {device: 0, host: 0, storage: 0}}
  - drain
  # The checksum refuses a damaged file, and the prompt is computed again.
  - damage_storage: 77
  - evict: device
  - evict: host
  - submit: {id: damaged, prompt: [[A, 59]], max_new_tokens: 4, expect: {device: 0, host: 0, storage: 0}}
