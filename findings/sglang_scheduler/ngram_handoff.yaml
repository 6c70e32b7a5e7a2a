# The first request that reaches a decode node with NGRAM drafts.
format: 1
family: full
policy: sglang
models: [witness]
modes: [pd]
config: {device_tokens: 256, mtp_step: 2}
steps:
  - submit: {id: a, prompt: [[A, 9]], max_new_tokens: 4}
