# Prompts that a weak key would take for `original`. Each may reuse only the pages before its edit.
format: 1
family: full
config: {page_size: 4, chunked_prefill_size: 16, device_tokens: 512}
models: [witness]
steps:
  - submit: {id: original, prompt: [[A, 17]], max_new_tokens: 1}
  - drain
  - submit: {id: swapped, prompt: [[A, 5], {stream: A, start: 6, length: 1}, {stream: A, start: 5, length: 1}, [A, 10]], max_new_tokens: 1}
  - submit: {id: first-of-page, prompt: [[A, 4], [B, 1], [A, 12]], max_new_tokens: 1}
  - submit: {id: last-of-page, prompt: [[A, 7], [B, 1], [A, 9]], max_new_tokens: 1}
  - submit: {id: repeated-page, prompt: [[A, 4], {stream: A, start: 0, length: 4}, [A, 9]], max_new_tokens: 1}
  - submit: {id: high-bits, prompt: [[A, 6], {stream: A, length: 1, plus: 131072}, [A, 10]], max_new_tokens: 1}
