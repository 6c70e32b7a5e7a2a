# A stop token comes first, in the middle of accepted drafts, and last.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 16, mtp_step: 3, device_tokens: 512}
requires: [early stop]
steps:
  - submit: {id: first, prompt: [[A, 40]], max_new_tokens: 9, stop_at: 1}
  - submit: {id: middle, prompt: [[B, 40]], max_new_tokens: 9, stop_at: 3}
  - submit: {id: last, prompt: [[C, 40]], max_new_tokens: 5, stop_at: 5}
  - drain
  - submit: {id: next, prompt: [[B, 40], {output: middle}, [b, 5]], max_new_tokens: 2}
