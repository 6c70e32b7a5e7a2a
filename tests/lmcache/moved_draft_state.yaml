# r4's last state is in a block that was a draft's. It is preempted, and the block is zeroed before its store reads it.
format: 1
family: linear_full
config: {block_size: 2, long_prefill_token_threshold: 5, num_speculative_tokens: 1, async_scheduling: true, host_pages: 32, kv_connector: LMCacheMPConnector, connector_hooks: missing_field, device_tokens: 66}
models: [witness]
policy: vllm
steps:
  - submit: {id: r2, prompt: [[s0, 24], [r0, 3], [s1, 1], [r1, 9], [s2, 1]], max_new_tokens: 6, delay: {offload: [6]}}
  - until: {id: r2, tokens: 1}
  - submit: {id: r3, prompt: [[s0, 24], [s3, 1]], max_new_tokens: 1}
  - submit: {id: r4, prompt: [[s4, 13], [x, 4], [s4, 3]], max_new_tokens: 1}
  - submit: {id: r5, prompt: [[s0, 3], [s5, 5]], max_new_tokens: 1}
  - submit: {id: r6, prompt: [[s4, 9]], max_new_tokens: 1}
