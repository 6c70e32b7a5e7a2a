# PD pages that come late, out of order or never.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 4
  chunked_prefill_size: 10
  device_tokens: 128
  pd_kv_page_size: 8
modes: [pd]
requires: [reordered pages, failed transfer, abort, pause, decode-side hit]
steps:
  - submit: {id: reordered, prompt: [[A, 30]], max_new_tokens: 4, delay: {pd: [6, 0, 3]}}
  - drain
  # What the prefill worker has cached is sent too. One page is lost.
  - submit: {id: lost, prompt: [[A, 30]], max_new_tokens: 4, delay: {pd: [4, 0]}, fail: {pd: 1}, expect: {device: 28}}
  - drain
  # Neither worker may free slots that a queued page names.
  - submit: {id: aborted, prompt: [[B, 30]], max_new_tokens: 4, delay: {pd: [5]}}
  - step: 2
  - abort: aborted
  - submit: {id: paused-early, prompt: [[C, 30]], max_new_tokens: 4, delay: {pd: [5]}}
  - step: 2
  - pause: paused-early
  - drain
  # The decode worker checkpoints only when it recomputes after a pause.
  - submit: {id: paused-late, prompt: [[D, 10]], max_new_tokens: 8}
  - step: 5
  - pause: paused-late
  - drain
  - submit: {id: both-hit, prompt: [[D, 20]], max_new_tokens: 4, expect: {device: 8}, expect_decode: {device: 8}}
  - submit: {id: no-prefill, prompt: [[D, 9]], max_new_tokens: 4, expect_decode: {device: 8}}
  - submit: {id: one-token, prompt: [{tokens: [7]}], max_new_tokens: 1}
  - drain
  # Only what was to come is given back, and not the hit.
  - submit: {id: lost-after-hit, prompt: [[D, 30]], max_new_tokens: 4, fail: {pd: 0}}
