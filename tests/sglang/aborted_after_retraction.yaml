# b is retracted as it is aborted. It comes back without its draft KV, and ends before another step. e then hits its pages.
format: 1
family: full
policy: sglang
models: [witness]
modes: [pd]
config: {page_size: 4, chunked_prefill_size: 64, host_pages: 456, mtp_step: 3, speculative_algorithm: EAGLE, device_tokens: 38}
steps:
  - submit: {id: a, prompt: [[A, 24]], max_new_tokens: 12, accept: [1, 0, 2]}
  - submit: {id: b, prompt: [[B, 15]], max_new_tokens: 5, accept: [0]}
  - until: {id: b, tokens: 18}
  - abort: b
  - submit: {id: c, prompt: [[C, 21]], max_new_tokens: 8}
  - submit: {id: d, prompt: [[D, 24]], max_new_tokens: 13}
  - submit: {id: e, prompt: [[B, 15], {output: b}], max_new_tokens: 1}
