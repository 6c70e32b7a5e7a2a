# With drafts and a full pool, the last request of the batch is aborted, though it would fit alone.
format: 1
family: full
policy: sglang
config: {page_size: 1, hicache_storage_backend: file, prefetch_threshold: 1, chunked_prefill_size: 64, running_max_req_size: 3, host_pages: 32, mtp_step: 3, overlap_schedule: true, device_tokens: 56}
models: [witness]
modes: [normal]
steps:
  - submit: {id: r0, prompt: [[s0, 21]], max_new_tokens: 1}
  - submit: {id: r2, prompt: [[s0, 21], [r1, 4], [s2, 1]], max_new_tokens: 3}
  - submit: {id: r3, prompt: [[s0, 21]], max_new_tokens: 1}
  - step: 1
  - submit: {id: r4, prompt: [[s0, 21], {output: r0}, [s3, 1], {output: r3}, [s4, 1]], max_new_tokens: 1, lora: y}
  - submit: {id: r5, prompt: [[s0, 21], {output: r0}, [s3, 1], {output: r3}, [s4, 1]], max_new_tokens: 2, lora: y}
  - until: {id: r4, tokens: 1}
  - submit: {id: r6, prompt: [[s0, 21], {output: r0}, [s3, 1], {output: r3}, [s4, 1]], max_new_tokens: 1, delay: {offload: [6], backup: [6], prefetch: [6], pd: [6]}}
  - step: 2
  - submit: {id: r9, prompt: [[s0, 21], {output: r0}, [s3, 1], {output: r3}, [s4, 1], {output: r6}, [s8, 12], [r8, 4]], max_new_tokens: 1, lora: y}
