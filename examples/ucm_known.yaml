format: 1
include: [sglang_scheduler_known.yaml]
known: []
