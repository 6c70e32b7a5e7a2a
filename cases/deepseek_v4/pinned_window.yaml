# An offload that starts after a prefill pins the window pages that the same step's decode had counted on.
format: 1
family: deepseek_v4
policy: sglang
config: {page_size: 8, sliding_window: 4, compress_ratios: [2, 8], hicache_write_policy: write_through_selective,
         chunked_prefill_size: 13, pd_kv_page_size: 64, host_pages: 32, device_tokens: 981, window_tokens: 36}
models: [witness]
steps:
  - submit: {id: other, prompt: [[A, 9], [B, 55]], max_new_tokens: 4, namespace: other}
  - step: 1
  - submit: {id: first, prompt: [[A, 9], [B, 55]], max_new_tokens: 12}
  - step: 14
  - step: 6
  - submit: {id: second, prompt: [[A, 9], [B, 55], [C, 1]], max_new_tokens: 1}
