# The prefill node writes into the decode node's blocks: all of a prompt, then only its end, and two prompts at once.
format: 1
family: linear_full
policy: vllm
config: {block_size: 8, max_num_batched_tokens: 16, device_tokens: 512, async_scheduling: true, nixl_mode: push}
models: [witness]
modes: [pd]
steps:
  - submit: {id: cold, prompt: [[A, 37]], max_new_tokens: 3, delay: {pd: [3]}}
  - drain
  - submit: {id: longer, prompt: [[A, 50]], max_new_tokens: 3, delay: {pd: [4]}}
  - submit: {id: other, prompt: [[B, 21]], max_new_tokens: 3, delay: {route: [2]}}
  - drain
  - submit: {id: left, prompt: [[C, 20]], max_new_tokens: 3, delay: {pd: [6]}}
  - step: 5
  - abort: left
  - submit: {id: after, prompt: [[D, 20]], max_new_tokens: 3}
