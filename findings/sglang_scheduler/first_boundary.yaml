# a's first decode step ends on 256, and the step that is dropped after its last one ends on 512, in the same slot.
format: 1
family: linear_full
policy: sglang
config: {page_size: 64, overlap_schedule: true}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 255]], max_new_tokens: 300, stop_at: 257}
  - drain
  - submit: {id: b, prompt: [[A, 255], {output: a}], max_new_tokens: 2}
