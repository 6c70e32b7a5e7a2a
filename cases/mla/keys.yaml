# Equal tokens share nothing under another adapter, and only what comes before another image.
format: 1
family: mla
policy: sglang
config: {page_size: 16, device_tokens: 1024}
requires: [hit under an adapter, hit over media]
steps:
  - submit: {id: first, prompt: [[A, 40], {media: cat, length: 30}, [A, 20]], max_new_tokens: 2, lora: x}
  - drain
  - submit: {id: same, prompt: [[A, 40], {media: cat, length: 30}, [A, 20]], max_new_tokens: 2, lora: x, expect: {device: 80}}
  - submit: {id: dog, prompt: [[A, 40], {media: dog, length: 30}, [A, 20]], max_new_tokens: 2, lora: x, expect: {device: 32}}
  - submit: {id: base, prompt: [[A, 40], {media: cat, length: 30}, [A, 20]], max_new_tokens: 2, expect: {device: 0}}
  - submit: {id: salted, prompt: [[A, 40], {media: cat, length: 30}, [A, 20]], max_new_tokens: 2, namespace: x, expect: {device: 0}}
