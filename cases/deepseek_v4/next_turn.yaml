# Output is cached too, so the next turn resumes inside it. A prefill worker never sees that output.
format: 1
family: deepseek_v4
policy: sglang
config: {device_tokens: 2048}
modes: [normal]
steps:
  - submit: {id: first, prompt: [[A, 250]], max_new_tokens: 8}
  - drain
  - submit: {id: next, prompt: [[A, 250], {output: first}, [b, 20]], max_new_tokens: 8, expect: {device: 256}}
