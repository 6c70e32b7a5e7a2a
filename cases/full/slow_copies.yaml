# In a pool for two prompts, blocks are wanted again while their stores, loads and pulls are still under way.
format: 1
family: full
policy: vllm
config: {block_size: 8, max_num_batched_tokens: 32, device_tokens: 96, host_pages: 32, blocks_per_chunk: 2,
         async_scheduling: true}
models: [witness]
requires: [host restore]
steps:
  - submit: {id: a, prompt: [[A, 45]], max_new_tokens: 2, delay: {offload: [8], pd: [4]}}
  - submit: {id: b, prompt: [[B, 45]], max_new_tokens: 2, delay: {offload: [8], pd: [1]}}
  - submit: {id: c, prompt: [[C, 60]], max_new_tokens: 2, delay: {offload: [3], pd: [5]}}
  - drain
  - evict: device
  - submit: {id: a chunk and a half, prompt: [[A, 28]], max_new_tokens: 1}
  - drain
  - submit: {id: a again, prompt: [[A, 45]], max_new_tokens: 2, delay: {prefetch: [5]}}
  - submit: {id: b again, prompt: [[B, 45]], max_new_tokens: 2, delay: {prefetch: [1]}}
  - submit: {id: c again, prompt: [[C, 60]], max_new_tokens: 2, delay: {prefetch: [3]}}
  - drain
  - submit: {id: failed pull, prompt: [[D, 30]], max_new_tokens: 2, delay: {pd: [2]}, fail: {pd: 0}}
  - submit: {id: beside it, prompt: [[E, 30]], max_new_tokens: 2}
