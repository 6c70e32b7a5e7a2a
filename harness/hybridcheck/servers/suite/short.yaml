# Repeats, a next turn, and forks with short suffixes, after which a wrong state has had no time to fade.
format: 1
family: server
steps:
  - submit: {id: first, prompt: [[A, 300]], max_new_tokens: 16}
  - drain
  - submit: {id: repeat, prompt: [[A, 300]], max_new_tokens: 16}
  - drain
  - submit: {id: next turn, prompt: [[A, 300], {output: first}, [B, 3]], max_new_tokens: 16}
  - drain
  - submit: {id: one more, prompt: [[A, 301]], max_new_tokens: 16}
  - drain
  - submit: {id: late fork, prompt: [[A, 293], [C, 2]], max_new_tokens: 16}
  - drain
  - submit: {id: boundary, prompt: [[A, 256]], max_new_tokens: 16}
  - drain
  - submit: {id: past boundary, prompt: [[A, 257]], max_new_tokens: 16}
  - drain
  - submit: {id: boundary again, prompt: [[A, 256]], max_new_tokens: 16}
  - drain
  - submit: {id: middle fork, prompt: [[A, 137], [D, 5]], max_new_tokens: 16}
  - drain
  - submit: {id: middle again, prompt: [[A, 137], [D, 5]], max_new_tokens: 16}
