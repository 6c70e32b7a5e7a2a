# Beside a decoding request, a is cut at 448 and 959. Its state at 1,087 is cached as that at 1,024.
format: 1
family: linear_full
policy: sglang
config: {page_size: 64, chunked_prefill_size: 512, enable_mixed_chunk: true}
models: [witness]
modes: [normal]
steps:
  - submit: {id: x, prompt: [[X, 20]], max_new_tokens: 8}
  - step: 3
  - submit: {id: a, prompt: [[A, 1100]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 1109]], max_new_tokens: 2}
