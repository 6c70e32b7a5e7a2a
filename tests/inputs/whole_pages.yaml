# A prompt's last token is always computed, so no cache need keep the page that has it.
format: 1
family: full
models: [witness]
modes: [normal]
config: {page_size: 4, device_tokens: 200}
steps:
  - submit: {id: a, prompt: [[A, 8]], max_new_tokens: 2}
  - drain
  - submit: {id: b, prompt: [[A, 12]], max_new_tokens: 2}
