# Requests that share a prefix arrive together, one disconnects, and the survivors come back.
format: 1
family: server
steps:
  - submit: {id: a, prompt: [[A, 600]], max_new_tokens: 16}
  - submit: {id: b, prompt: [[A, 600]], max_new_tokens: 16}
  - submit: {id: c, prompt: [[A, 530], [C, 40]], max_new_tokens: 16}
  - submit: {id: d, prompt: [[D, 90]], max_new_tokens: 16}
  - drain
  - submit: {id: cut, prompt: [[A, 600], [E, 150]], max_new_tokens: 64}
  - step: 2
  - submit: {id: beside, prompt: [[A, 600], [F, 1]], max_new_tokens: 16}
  - abort: cut
  - drain
  - submit: {id: after, prompt: [[A, 600], [E, 150]], max_new_tokens: 16}
  - drain
  - submit: {id: c again, prompt: [[A, 530], [C, 40]], max_new_tokens: 16}
