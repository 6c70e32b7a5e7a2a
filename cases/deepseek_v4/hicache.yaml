# One prompt from each tier, and then from all three at once.
format: 1
family: deepseek_v4
policy: sglang
config: {chunked_prefill_size: 256, device_tokens: 4096, host_pages: 32, hicache_storage_backend: file}
requires: [cold, device hit, host restore, disk restore]
steps:
  - submit: {id: cold, prompt: [[A, 1100]], max_new_tokens: 6, expect: {device: 0, host: 0, storage: 0}}
  - drain
  - submit: {id: L1, prompt: [[A, 1100]], max_new_tokens: 6, expect: {device: 1024}, expect_decode: {device: 768}}
  - drain
  - evict: device
  - submit: {id: L2, prompt: [[A, 1100]], max_new_tokens: 6, expect: {host: 1024}, expect_decode: {host: 768}}
  - drain
  - evict: device
  - evict: host
  - submit: {id: L3, prompt: [[A, 1100]], max_new_tokens: 6, expect: {storage: 1024}, expect_decode: {storage: 768}}
  - drain
  - evict: device
  - evict: host
  # two pages come back to the host, and then one to the device
  - submit: {id: to host, prompt: [[A, 600]], max_new_tokens: 1, expect: {storage: 512}}
  - drain
  - evict: device
  - submit: {id: to device, prompt: [[A, 300]], max_new_tokens: 1, expect: {host: 256}}
  - drain
  - submit:
      id: mixed
      prompt: [[A, 1100]]
      max_new_tokens: 6
      expect: {device: 256, host: 256, storage: 512}
      expect_decode: {device: 256, host: 256, storage: 256}
