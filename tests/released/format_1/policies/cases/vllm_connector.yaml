format: 1
family: full
policy: vllm
config:
  block_size: 4
  host_pages: 1
  kv_connector: 'my_package.connector:MyConnector'
  kv_connector_extra_config: {path: kv, shards: [1, 2]}
models: [witness]
steps:
  - submit: {id: a, prompt: [[A, 33]], max_new_tokens: 4}
  - drain
  - submit: {id: b, prompt: [[A, 33], {output: a}, [B, 3]], max_new_tokens: 3}
