# One token in and one token out take paths of their own, such as a state that is never cleared.
format: 1
family: server
steps:
  - submit: {id: before, prompt: [[A, 40]], max_new_tokens: 16}
  - drain
  - submit: {id: one in, prompt: [[B, 1]], max_new_tokens: 16}
  - drain
  - submit: {id: one out, prompt: [[A, 41]], max_new_tokens: 1}
  - drain
  - submit: {id: one again, prompt: [[B, 1]], max_new_tokens: 16}
  - drain
  - submit: {id: two in, prompt: [[B, 2]], max_new_tokens: 16}
