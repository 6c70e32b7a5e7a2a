# checkpoint_refactor at sizes that an engine's own kernels can run on a CPU. With the real model each token leads by more
# than twice the bound for float16, so none is a near-tie.
format: 1
family: linear_full
policy: lightllm
config: {linear_att_hash_page_size: 32, linear_att_page_block_num: 4, linear_att_cache_size: 16, chunked_prefill_size: 128,
         device_tokens: 768, host_pages: 16, pd_kv_page_size: 128}
requires: [cold, device hit, concurrency, host restore]
steps:
  - submit: {id: under a page, prompt: [[S, 21]], max_new_tokens: 3, expect: {device: 0, host: 0}}
  - drain
  - submit: {id: cold, prompt: [[A, 141]], max_new_tokens: 3, expect: {device: 0, host: 0}}
  - drain
  - submit: {id: big page, prompt: [[A, 300]], max_new_tokens: 3, expect: {device: 128, host: 0}}
  - drain
  - submit: {id: small page, prompt: [[A, 288], [b1, 1]], max_new_tokens: 3, expect: {device: 288, host: 0}}
  - drain
  - submit: {id: first of three, prompt: [[A, 256], [c3, 2]], max_new_tokens: 6, expect: {device: 256, host: 0}}
  - submit: {id: second of three, prompt: [[A, 128], [d, 32]], max_new_tokens: 6, expect: {device: 128, host: 0}}
  - submit: {id: third of three, prompt: [[F, 72]], max_new_tokens: 6, expect: {device: 0, host: 0}}
  - drain
  - submit: {id: takes all room, prompt: [[X, 702]], max_new_tokens: 2, expect: {device: 0, host: 0}}
  - drain
  - submit: {id: from the host, prompt: [[A, 288], [e, 2]], max_new_tokens: 3, expect: {device: 0, host: 288}}
