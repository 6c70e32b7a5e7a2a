# a's prefill shares a batch with x's decode steps, and b resumes from the snapshot that it should have taken.
format: 1
family: linear_full
policy: sglang
models: [witness]
modes: [normal]
config: {page_size: 8, mamba_chunk_size: 4, mamba_track_interval: 8, chunked_prefill_size: 24, enable_mixed_chunk: true}
steps:
  - submit: {id: x, prompt: [[X, 80]], max_new_tokens: 8}
  - step: 4
  - submit: {id: a, prompt: [[A, 12]], max_new_tokens: 2}
  - drain
  - submit: {id: b, prompt: [[A, 12]], max_new_tokens: 2}
