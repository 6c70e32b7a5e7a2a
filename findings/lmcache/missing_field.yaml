# Any request that runs for two steps. Play it without the hooks that supply the field.
format: 1
family: full
policy: vllm
models: [witness]
modes: [normal]
config: {kv_connector: LMCacheMPConnector, host_pages: 8}
steps:
  - submit: {id: a, prompt: [[A, 3]], max_new_tokens: 2}
