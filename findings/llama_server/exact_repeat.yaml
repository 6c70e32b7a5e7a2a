# crash.server-died: after one generated token the slot holds exactly the prompt, and the repeat must step back from it.
format: 1
family: server
steps:
  - submit: {id: a, prompt: [[A, 10]], max_new_tokens: 1}
  - drain
  - submit: {id: b, prompt: [[A, 10]], max_new_tokens: 1}
