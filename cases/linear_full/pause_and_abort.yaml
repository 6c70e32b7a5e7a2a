# Requests that stop early. A big page is 16 tokens.
format: 1
family: linear_full
policy: lightllm
config:
  linear_att_hash_page_size: 4
  linear_att_page_block_num: 4
  chunked_prefill_size: 10
  device_tokens: 80
  pd_kv_page_size: 8
modes: [normal]  # the step counts below are those of one worker
requires: [pause, abort]
steps:
  # Aborted between its two big pages, so it leaves nothing, and must free the checkpoint at 16.
  - submit: {id: early, prompt: [[A, 39]], max_new_tokens: 4}
  - step: 2
  - abort: early
  - drain
  # Aborted at its last big page, which stays.
  - submit: {id: late, prompt: [[A, 39]], max_new_tokens: 4, expect: {device: 0}}
  - step: 4
  - abort: late
  - drain
  # Resuming after a pause finds this request's own checkpoint at 36, which is no hit.
  - submit: {id: paused, prompt: [[A, 39]], max_new_tokens: 8, expect: {device: 32}}
  - step: 4
  - pause: paused
  - drain
  # These two do not fit together.
  - submit: {id: first, prompt: [[B, 50]], max_new_tokens: 8, expect: {device: 0}}
  - submit: {id: second, prompt: [[C, 50]], max_new_tokens: 8, expect: {device: 0}}
