# A page's state depends on all before it, so equal tokens after another beginning are no hit.
format: 1
family: full
config: {page_size: 4, chunked_prefill_size: 10, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 18]], max_new_tokens: 2, expect: {device: 0}}
  - submit: {id: b, prompt: [[B, 18]], max_new_tokens: 2, expect: {device: 0}}
  - drain
  - submit: {id: graft, prompt: [[B, 8], [A, 10]], max_new_tokens: 4, expect: {device: 8}}
  - drain
  - submit: {id: a-again, prompt: [[A, 18]], max_new_tokens: 4, expect: {device: 16}}
