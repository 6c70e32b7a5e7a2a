# Decode retracts a, and saves the target's KV but not the draft model's. a comes back in other slots, so its drafts
# are made from whatever those hold.
format: 1
family: full
policy: sglang
models: [witness]
modes: [pd]
config: {page_size: 4, mtp_step: 2, speculative_algorithm: EAGLE, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 12}
  - submit: {id: b, prompt: [[B, 9]], max_new_tokens: 24}
  - until: {id: a, tokens: 12}
  - pause: a
