# Prompts that a weak key would take for `original`, first on the device and then on the host.
format: 1
family: linear_full
config: {linear_att_hash_page_size: 64, linear_att_page_block_num: 2, chunked_prefill_size: 512, device_tokens: 4096, host_pages: 32}
models: [witness]
modes: [normal]
steps:
  - submit: {id: original, prompt: [[A, 260]], max_new_tokens: 1}
  - drain
  - submit: {id: swapped, prompt: [[A, 70], {stream: A, start: 71, length: 1}, {stream: A, start: 70, length: 1}, [A, 188]], max_new_tokens: 1}
  - submit: {id: first-of-page, prompt: [[A, 64], [B, 1], [A, 195]], max_new_tokens: 1}
  - submit: {id: last-of-page, prompt: [[A, 127], [B, 1], [A, 132]], max_new_tokens: 1}
  - submit: {id: repeated-page, prompt: [[A, 64], {stream: A, start: 0, length: 64}, [A, 132]], max_new_tokens: 1}
  - submit: {id: high-bits, prompt: [[A, 70], {stream: A, length: 1, plus: 131072}, [A, 189]], max_new_tokens: 1}
  - drain
  - evict: device
  - submit: {id: swapped-on-host, prompt: [[A, 80], {stream: A, start: 81, length: 1}, {stream: A, start: 80, length: 1}, [A, 178]], max_new_tokens: 1}
  - submit: {id: high-bits-on-host, prompt: [[A, 80], {stream: A, length: 1, plus: 131072}, [A, 179]], max_new_tokens: 1}
