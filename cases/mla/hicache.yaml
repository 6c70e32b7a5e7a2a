# One prompt from each tier, and then from all three at once. K and V have host buffers of their own.
format: 1
family: mla
policy: sglang
config: {chunked_prefill_size: 256, device_tokens: 2048, host_pages: 32, hicache_storage_backend: file,
         hicache_mem_layout: page_first_kv_split}
requires: [cold, device hit, host restore, disk restore]
steps:
  - submit: {id: cold, prompt: [[A, 900]], max_new_tokens: 6, expect: {device: 0, host: 0, storage: 0}}
  - drain
  - submit: {id: L1, prompt: [[A, 900]], max_new_tokens: 6, expect: {device: 896}, expect_decode: {device: 896}}
  - drain
  - evict: device
  - submit: {id: L2, prompt: [[A, 900]], max_new_tokens: 6, expect: {host: 896}, expect_decode: {host: 896}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: L3, prompt: [[A, 900]], max_new_tokens: 6, expect: {storage: 896}, expect_decode: {storage: 896}}
  - drain
  - evict: device
  - evict: host
  # eight pages come back to the host, and then three to the device
  - submit: {id: to host, prompt: [[A, 520]], max_new_tokens: 1, expect: {storage: 512}}
  - drain
  - evict: device
  - submit: {id: to device, prompt: [[A, 200]], max_new_tokens: 1, expect: {host: 192}}
  - drain
  - submit:
      id: mixed
      prompt: [[A, 900]]
      max_new_tokens: 6
      expect: {device: 192, host: 320, storage: 384}
      expect_decode: {device: 192, host: 320, storage: 384}
