# d's pull fails, so it gives up its blocks. It needs more to be computed than b's and c's pulls have left, and they wait behind it.
format: 1
family: window_full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, sliding_window: 13, window_block_size: 4, max_num_batched_tokens: 15, tp: 2, device_tokens: 101}
steps:
  - submit: {id: a, prompt: [[A, 79]], max_new_tokens: 1}
  - submit: {id: b, prompt: [[A, 79]], max_new_tokens: 1}
  - step: 2
  - submit: {id: c, prompt: [[A, 8]], max_new_tokens: 1}
  - submit: {id: d, prompt: [[D, 50]], max_new_tokens: 1, fail: {pd: 1}, priority: -1}
