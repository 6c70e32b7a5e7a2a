format: 1
names: {InferReq: InferenceRequest}
scope: [lightllm/server/router/my_cache.py, lightllm/common/my_pools]
known: known.yaml
