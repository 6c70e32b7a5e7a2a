# The only request to be released in a pass holds no KV, because its transfer failed.
format: 1
family: linear_full
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 100]], max_new_tokens: 4, fail: {pd: 0}}
