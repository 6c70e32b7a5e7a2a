# SGLang on one GPU with all three tiers, and a pool small enough to fill. Set MODEL to the model's folder.
format: 1
api: sglang
processes:
  - name: server
    env: {SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR: "{dir}"}
    command: >
      python -m sglang.launch_server
      --model-path {env.MODEL} --host 127.0.0.1 --port {port} --nccl-port {nccl_port}
      --chunked-prefill-size 1024 --max-total-tokens 16384
      --enable-hierarchical-cache --hicache-ratio 4 --hicache-storage-backend file
