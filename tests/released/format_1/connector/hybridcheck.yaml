format: 1
target: vllm
set:
  kv_connector: LMCacheMPConnector
  kv_connector_extra_config: {lmcache.mp.autostart.server_args: --separate-object-groups}
families: [full, linear_full]
build: python setup.py build_ext --inplace
known: known.yaml
