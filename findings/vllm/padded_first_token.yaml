# b has one token, and joins a batch that only decodes, so it is padded with drafts. The GDN layers take it for a
# prefill of three tokens, and its second token is wrong.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config: {block_size: 16, num_speculative_tokens: 2, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 3]], max_new_tokens: 6}
  - until: {id: a, tokens: 3}
  - submit: {id: b, prompt: [[B, 1]], max_new_tokens: 3}
