# a's two steps of drafts cross 8 and 12. The second is launched before the first one's result switches the slot.
format: 1
family: linear_full
policy: sglang
config: {page_size: 4, mamba_chunk_size: 4, mamba_track_interval: 4, mtp_step: 3, overlap_schedule: true}
models: [witness]
modes: [normal]
steps:
  - submit: {id: a, prompt: [[A, 6]], max_new_tokens: 6}
  - drain
  - submit: {id: b, prompt: [[A, 6], {output: a}, [B, 2]], max_new_tokens: 1}
