# Output is cached too, with drafts rejected across a page's end. A fork shares whole pages only.
format: 1
family: mla
policy: sglang
config: {chunked_prefill_size: 100, device_tokens: 512, host_pages: 8, mtp_step: 2}
requires: [device hit, host restore, draft rejection, pause, device eviction]
steps:
  - submit: {id: first, prompt: [[A, 250]], max_new_tokens: 12, accept: [2, 0, 1]}
  - drain
  - submit: {id: second, prompt: [[A, 250], {output: first}, [B, 30]], max_new_tokens: 8, expect_decode: {device: 256}}
  - submit: {id: fork, prompt: [[A, 191], [C, 60]], max_new_tokens: 8, accept: [0], expect: {device: 128}}
  - until: {id: fork, tokens: 253}
  - pause: fork
  - drain
  - submit: {id: other, prompt: [[D, 190]], max_new_tokens: 4}
  - drain
  - evict: device
  - submit: {id: again, prompt: [[A, 191], [C, 60]], max_new_tokens: 8, expect: {device: 0}}
