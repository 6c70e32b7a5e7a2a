# b's state is saved after the step in flight, whose token is then dropped and applied again.
format: 1
family: linear_full
policy: sglang
config: {page_size: 64, overlap_schedule: true}
models: [witness]
modes: [pd]
steps:
  - submit: {id: a, prompt: [[A, 100]], max_new_tokens: 12}
  - submit: {id: b, prompt: [[B, 100]], max_new_tokens: 12}
  - until: {id: b, tokens: 104}
  - pause: b
