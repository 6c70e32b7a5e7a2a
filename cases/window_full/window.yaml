# A hit needs the window before it. A miss for want of one leaves one at the branch point, so that the next hits.
format: 1
family: window_full
policy: sglang
config: {page_size: 64, sliding_window: 128, device_tokens: 4096}
requires: [device hit, branch point, rewind in place]
steps:
  - submit: {id: long, prompt: [[A, 1000]], max_new_tokens: 8}
  - until: {id: long, tokens: 1005}
  - rewind: {id: long, tokens: 3}
  - drain
  - submit: {id: again, prompt: [[A, 1000]], max_new_tokens: 2, expect: {device: 960}}
  - submit: {id: fork, prompt: [[A, 500], [b, 20]], max_new_tokens: 2, expect: {device: 0}}
  - drain
  - submit: {id: second_fork, prompt: [[A, 500], [c, 20]], max_new_tokens: 2, expect: {device: 448}}
