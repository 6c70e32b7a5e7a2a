# Three requests in a window pool of four pages: rejected drafts across C4, C128 and page ends, retraction and an abort.
format: 1
family: deepseek_v4
policy: sglang
config: {chunked_prefill_size: 256, device_tokens: 1280, window_tokens: 1024, mtp_step: 3}
requires: [draft rejection, pause, abort, window eviction, device eviction]
steps:
  - submit: {id: a, prompt: [[A, 507]], max_new_tokens: 12, accept: [1, 0, 3]}
  - submit: {id: b, prompt: [[B, 637]], max_new_tokens: 12, accept: [0, 2]}
  - submit: {id: c, prompt: [[C, 600]], max_new_tokens: 12}
  - step: 5
  - pause: a
  - abort: c
  - drain
  - submit: {id: d, prompt: [[A, 600]], max_new_tokens: 4}
