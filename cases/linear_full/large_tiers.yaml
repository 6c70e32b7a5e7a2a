# As tiers.yaml, at sizes that pass LightLLM's fixed thresholds. A big page and a host page are 256 tokens.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 64
  linear_att_page_block_num: 4
  chunked_prefill_size: 160
  device_tokens: 4096
  host_pages: 8
  enable_disk_cache: true
  disk_cache_prompt_limit_length: 0
models: [witness]
requires: [host restore, disk restore, damaged file, failed transfer]
steps:
  - submit: {id: cold, prompt: [[A, 939]], max_new_tokens: 4, delay: {offload: [3]}}
  - drain
  - evict: device
  - submit: {id: host, prompt: [[A, 939]], max_new_tokens: 4, expect: {device: 0, host: 896, storage: 0}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: unreadable, prompt: [[A, 257]], max_new_tokens: 4, fail: {prefetch: 0}, expect: {storage: 0}}
  - drain
  - submit: {id: longer, prompt: [[A, 513]], max_new_tokens: 4, expect: {device: 256, host: 0, storage: 256}}
  - drain
  - evict: device
  - submit: {id: short, prompt: [[A, 257]], max_new_tokens: 4, expect: {device: 0, host: 256, storage: 0}}
  - drain
  - submit: {id: all-three, prompt: [[A, 939]], max_new_tokens: 4, expect: {device: 256, host: 256, storage: 384}}
  - drain
  - damage_storage: 77
  - evict: device
  - evict: host
  - submit: {id: damaged, prompt: [[A, 939]], max_new_tokens: 4, expect: {device: 0, host: 0, storage: 0}}
