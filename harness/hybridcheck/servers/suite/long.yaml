# Repeats, a next turn, and forks with short suffixes, after which a wrong state has had no time to fade.
format: 1
family: server
steps:
  - submit: {id: first, prompt: [[A, 3400]], max_new_tokens: 16}
  - drain
  - submit: {id: repeat, prompt: [[A, 3400]], max_new_tokens: 16}
  - drain
  - submit: {id: next turn, prompt: [[A, 3400], {output: first}, [B, 3]], max_new_tokens: 16}
  - drain
  - submit: {id: one more, prompt: [[A, 3401]], max_new_tokens: 16}
  - drain
  - submit: {id: late fork, prompt: [[A, 3393], [C, 2]], max_new_tokens: 16}
  - drain
  - submit: {id: boundary, prompt: [[A, 3072]], max_new_tokens: 16}
  - drain
  - submit: {id: past boundary, prompt: [[A, 3073]], max_new_tokens: 16}
  - drain
  - submit: {id: boundary again, prompt: [[A, 3072]], max_new_tokens: 16}
  - drain
  - submit: {id: middle fork, prompt: [[A, 1545], [D, 5]], max_new_tokens: 16}
  - drain
  - submit: {id: middle again, prompt: [[A, 1545], [D, 5]], max_new_tokens: 16}
