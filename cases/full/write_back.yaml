# A page goes to the host only as the device evicts it, and then on to storage. The copies to the host are slow, so
# storage must not be given a page before its copy has landed.
format: 1
family: full
policy: sglang
config: {page_size: 8, chunked_prefill_size: 64, device_tokens: 128, host_pages: 64, hicache_write_policy: write_back,
         hicache_storage_backend: file, prefetch_threshold: 8}
models: [witness]
requires: [host restore, disk restore]
steps:
  - submit: {id: a, prompt: [[A, 70]], max_new_tokens: 2, delay: {offload: [6]}}
  - drain
  - submit: {id: takes its room, prompt: [[B, 100]], max_new_tokens: 2, delay: {offload: [6]}}
  - drain
  - submit: {id: from the host, prompt: [[A, 70]], max_new_tokens: 2, delay: {offload: [6]}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: from storage, prompt: [[A, 70]], max_new_tokens: 2}
  - drain
  - submit: {id: the other from storage, prompt: [[B, 100]], max_new_tokens: 2}
