# A request that is aborted in a step of drafts is sent all that the step accepted, beyond its limit.
format: 1
family: full
policy: sglang
config: {page_size: 4, mtp_step: 2}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 1]], max_new_tokens: 2}
  - until: {id: a, tokens: 1}
  - abort: a
