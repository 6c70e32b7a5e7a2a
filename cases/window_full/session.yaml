# A session keeps its last whole turn through an eviction and an aborted turn, and lets go of it when it is closed.
format: 1
family: window_full
policy: sglang
config: {page_size: 16, sliding_window: 32, device_tokens: 1024}
modes: [normal]
requires: [session hit, abort]
steps:
  - submit: {id: first, prompt: [[A, 90]], max_new_tokens: 8, session: chat}
  - drain
  - submit: {id: left, prompt: [[A, 90], {output: first}, [b, 5]], max_new_tokens: 8, session: chat}
  - step: 1
  - abort: left
  - drain
  - evict: device
  - submit: {id: next, prompt: [[A, 90], {output: first}, [c, 5]], max_new_tokens: 2, session: chat, expect: {device: 96}}
  - drain
  - close_session: chat
  - evict: device
  - submit: {id: late, prompt: [[A, 90], {output: first}, [d, 5]], max_new_tokens: 2, expect: {device: 0}}
