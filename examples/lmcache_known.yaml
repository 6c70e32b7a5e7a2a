format: 1
include: [vllm_known.yaml]
known: []
