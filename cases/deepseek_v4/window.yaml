# Where a prefix can be resumed, at the real geometry: pages of 256, a window of 128, ratios 4 and 128.
format: 1
family: deepseek_v4
policy: sglang
config: {chunked_prefill_size: 1024, device_tokens: 8192}
requires: [device hit, branch point, tombstone revived]
steps:
  # cold; only the two pages before the chunk end at 1024 keep their windows
  - submit: {id: cold, prompt: [[A, 1100]], max_new_tokens: 8, expect: {device: 0}}
  - drain
  - submit: {id: again, prompt: [[A, 1100]], max_new_tokens: 8, expect: {device: 1024}, expect_decode: {device: 768}}
  - drain
  # 512 matches but is a tombstone, so this request misses, and leaves a window at the branch point
  - submit: {id: second, prompt: [[A, 600], [b, 23]], max_new_tokens: 8, expect: {device: 0}}
  - drain
  - submit: {id: third, prompt: [[A, 600], [c, 40]], max_new_tokens: 8, expect: {device: 512}}
  - drain
  # the last token is always computed
  - submit: {id: whole page, prompt: [[A, 512]], max_new_tokens: 8, expect: {device: 256}, expect_decode: {device: 0}}
  - drain
  # decoding completes a C4 group, a C128 group and a page
  - submit: {id: crossing, prompt: [[A, 253]], max_new_tokens: 8, expect: {device: 0}}
  - drain
