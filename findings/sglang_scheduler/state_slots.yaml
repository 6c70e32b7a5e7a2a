# With five state slots and a slow copy to the host, a request is admitted that has no slots, and the scheduler dies.
format: 1
family: linear_full
policy: sglang
config: {page_size: 1, max_mamba_cache_size: 5, chunked_prefill_size: 64, running_max_req_size: 3, host_pages: 8, mtp_step: 2, overlap_schedule: true, mamba_chunk_size: 4, mamba_track_interval: 8, device_tokens: 40}
models: [witness]
modes: [normal]
steps:
  - submit: {id: r4, prompt: [[s4, 10]], max_new_tokens: 2, accept: [1, 5], stop_at: 2}
  - until: {id: r4, tokens: 16}
  - step: 1
  - submit: {id: r5, prompt: [[s4, 6]], max_new_tokens: 1}
  - submit: {id: r6, prompt: [[s4, 6]], max_new_tokens: 6, priority: -1}
  - until: {id: r6, tokens: 1}
  - submit: {id: r7, prompt: [[s1, 3], [s7, 1]], max_new_tokens: 1, delay: {offload: [3]}, priority: -1}
