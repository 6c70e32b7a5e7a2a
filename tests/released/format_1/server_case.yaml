format: 1
family: server
steps:
  - submit: {id: a, prompt: [[A, 40]], max_new_tokens: 4}
  - save_slot: first
  - submit: {id: b, prompt: [[B, 40]], max_new_tokens: 4}
  - restore_slot: first
