# A prompt is pushed off the device, to the host if there is one, and comes back.
format: 1
family: server
steps:
  - submit: {id: a, prompt: [[A, 1100]], max_new_tokens: 16}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 1100]], max_new_tokens: 16}
  - drain
  - evict: device
  - submit: {id: c, prompt: [[A, 1100], {output: a}, [B, 2]], max_new_tokens: 16}
