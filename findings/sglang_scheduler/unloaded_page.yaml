# As r7 begins to decode, the tree gives it a page that r8's load from the host has not yet filled.
format: 1
family: linear_full
policy: sglang
config: {page_size: 1, max_mamba_cache_size: 1594, chunked_prefill_size: 64, host_pages: 64, node_order: PPPD, overlap_schedule: false, mamba_radix_cache_strategy: no_buffer, mamba_chunk_size: 4, mamba_track_interval: 8, hybrid_cache_checkpoints_level: 3, device_tokens: 766}
models: [witness]
modes: [pd]
steps:
  - submit: {id: r0, prompt: [[s0, 7]], max_new_tokens: 4, namespace: x, stop_at: 3}
  - submit: {id: r5, prompt: [[s4, 5], [s5, 3]], max_new_tokens: 2, namespace: y}
  - step: 3
  - evict: device
  - submit: {id: r6, prompt: [[s4, 5], [s5, 3], [s6, 23]], max_new_tokens: 5, namespace: y, fail: {load: 0}}
  - drain
  - submit: {id: r7, prompt: [[s4, 1], [s7, 1]], max_new_tokens: 4, namespace: y, stop_at: 2}
  - step: 1
  - submit: {id: r8, prompt: [[s4, 5], [s5, 3], [s6, 8]], max_new_tokens: 2, namespace: y}
