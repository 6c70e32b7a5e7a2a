# LightLLM on one GPU, with pages and a pool small enough for every path to run. Set MODEL to the model's folder.
# Each running request has a float32 state set aside at the start: the default of 256 takes 39 GB for Qwen3.5-27B.
format: 1
api: lightllm
processes:
  - name: server
    command: >
      python -m lightllm.server.api_server
      --model_dir {env.MODEL} --host 127.0.0.1 --port {port} --nccl_port {nccl_port} --tp 1 --disable_vision
      --linear_att_hash_page_size 256 --linear_att_page_block_num 4 --linear_att_cache_size 16 --running_max_req_size 16
      --chunked_prefill_size 512 --max_total_token_num 8192 --max_req_total_len 4096 --batch_max_tokens 1024
      --enable_cpu_cache --cpu_cache_storage_size 8
