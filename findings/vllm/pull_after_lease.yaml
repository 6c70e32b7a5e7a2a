# The proxy holds a for longer than its lease, and b takes its blocks on the prefill node. 0.34 then pulls b's KV for a.
format: 1
family: full
policy: vllm
models: [witness]
modes: [pd]
config: {block_size: 8, num_gpu_blocks_override: 6, device_tokens: 256}
steps:
  - submit: {id: a, prompt: [[A, 20]], max_new_tokens: 2, delay: {route: [40]}}
  - submit: {id: b, prompt: [[B, 30]], max_new_tokens: 2}
