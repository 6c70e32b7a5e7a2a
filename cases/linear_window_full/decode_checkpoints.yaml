# Drafts carry a request past a checkpoint at 128, and it ends a page later. The next turn resumes from 128.
format: 1
family: linear_window_full
policy: sglang
config: {page_size: 16, sliding_window: 16, mamba_track_interval: 64, mtp_step: 3, device_tokens: 1024}
modes: [normal]
requires: [decode checkpoint, draft rejection]
steps:
  - submit: {id: first, prompt: [[A, 120]], max_new_tokens: 30, accept: [2, 3]}
  - drain
  - submit: {id: next, prompt: [[A, 120], {output: first}, [b, 5]], max_new_tokens: 2, expect: {device: 128}}
  - submit: {id: again, prompt: [[A, 120]], max_new_tokens: 2, expect: {device: 112}}
