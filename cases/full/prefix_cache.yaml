# Plain attention can resume from any whole page, short of the last token.
format: 1
family: full
config: {page_size: 4, chunked_prefill_size: 10, device_tokens: 256}
steps:
  - submit: {id: cold, prompt: [[A, 30]], max_new_tokens: 2, expect: {device: 0}}
  - drain
  - submit: {id: fork, prompt: [[A, 15], [b, 9]], max_new_tokens: 4, expect: {device: 12}}
  - submit: {id: last-token, prompt: [[A, 16]], max_new_tokens: 4, expect: {device: 12}}
  - submit: {id: longer, prompt: [[A, 41]], max_new_tokens: 4, expect: {device: 28}}
  - drain
  - evict: device
  - submit: {id: evicted, prompt: [[A, 30]], max_new_tokens: 4, expect: {device: 0}}
