# After a failed pull the request starts again with a load from the host. Its own reservation from the pull is still
# counted against it, so in a small pool it waits for ever.
format: 1
family: full
config: {block_size: 2, num_speculative_tokens: 3, host_pages: 32, device_tokens: 30}
models: [witness]
policy: vllm
modes: [pd]
steps:
  - submit: {id: r8, prompt: [[s4, 1], [s6, 1], [r6, 1], [s8, 10]], max_new_tokens: 1}
  - submit: {id: r9, prompt: [[s9, 15]], max_new_tokens: 1}
  - submit: {id: r10, prompt: [[s4, 1], [s6, 1]], max_new_tokens: 1}
  - submit: {id: r11, prompt: [[s4, 1], [s6, 1], [r6, 1], [s8, 10]], max_new_tokens: 1, fail: {pd: 0}}
