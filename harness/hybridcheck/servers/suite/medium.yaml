# Repeats, a next turn, and forks with short suffixes, after which a wrong state has had no time to fade.
format: 1
family: server
steps:
  - submit: {id: first, prompt: [[A, 1300]], max_new_tokens: 16}
  - drain
  - submit: {id: repeat, prompt: [[A, 1300]], max_new_tokens: 16}
  - drain
  - submit: {id: next turn, prompt: [[A, 1300], {output: first}, [B, 3]], max_new_tokens: 16}
  - drain
  - submit: {id: one more, prompt: [[A, 1301]], max_new_tokens: 16}
  - drain
  - submit: {id: late fork, prompt: [[A, 1293], [C, 2]], max_new_tokens: 16}
  - drain
  - submit: {id: boundary, prompt: [[A, 1024]], max_new_tokens: 16}
  - drain
  - submit: {id: past boundary, prompt: [[A, 1025]], max_new_tokens: 16}
  - drain
  - submit: {id: boundary again, prompt: [[A, 1024]], max_new_tokens: 16}
  - drain
  - submit: {id: middle fork, prompt: [[A, 521], [D, 5]], max_new_tokens: 16}
  - drain
  - submit: {id: middle again, prompt: [[A, 521], [D, 5]], max_new_tokens: 16}
