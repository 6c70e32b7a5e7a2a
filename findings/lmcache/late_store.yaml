# a's first store is three steps late. By then vLLM has given that state's block to a later chunk of a.
format: 1
family: linear_full
policy: vllm
models: [witness]
modes: [normal]
config:
  kv_connector: LMCacheMPConnector
  kv_connector_extra_config: {lmcache.mp.autostart.server_args: --separate-object-groups}
  block_size: 8
  max_num_batched_tokens: 8
  host_pages: 8
  device_tokens: 200
steps:
  - submit: {id: a, prompt: [[A, 49]], max_new_tokens: 1, delay: {offload: [3]}}
  - drain
  - evict: device
  - submit: {id: b, prompt: [[A, 8], [B, 3]], max_new_tokens: 1}
