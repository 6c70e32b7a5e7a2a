# diverged.slot-restore: b's checkpoint outlives the restore, and c resumes from it.
format: 1
family: server
steps:
  - submit: {id: a, prompt: [[A, 300]], max_new_tokens: 16}
  - save_slot: a
  - submit: {id: b, prompt: [[B, 200]], max_new_tokens: 16}
  - restore_slot: a
  - submit: {id: c, prompt: [[A, 230], [C, 4]], max_new_tokens: 16}
