# Decode retracts a, and asks for another prefill with no word of its adapter. So prefill computes it with the base model.
format: 1
family: full
policy: sglang
config: {page_size: 64}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 40]], max_new_tokens: 6, lora: x}
  - until: {id: a, tokens: 42}
  - pause: a
