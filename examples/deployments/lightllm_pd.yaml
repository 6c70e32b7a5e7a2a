# LightLLM as a master, a prefill node and a decode node, on two GPUs. Set MODEL to the model's folder.
# The two nodes refuse 127.0.0.1, so they take 127.0.0.2. This is still not loopback only: whatever --host is, the NCCL
# transport's control port binds to the address that `hostname -i` gives.
# Each running request has a float32 state set aside at the start: the default of 256 takes 39 GB for Qwen3.5-27B.
format: 1
api: lightllm
entry: master
ready: /readiness
processes:
  - name: master
    ready: /liveness
    command: >
      python -m lightllm.server.api_server --model_dir {env.MODEL} --host {host} --port {port}
      --run_mode pd_master --pd_master_mode 1p1d --max_req_total_len 4096 --max_total_token_num 8192
  - name: prefill
    ready: /liveness
    host: 127.0.0.2
    env: {CUDA_VISIBLE_DEVICES: "0"}
    command: >
      python -m lightllm.server.api_server --run_mode prefill
      --model_dir {env.MODEL} --host {host} --port {port} --nccl_port {nccl_port} --tp 1 --disable_vision
      --linear_att_hash_page_size 256 --linear_att_page_block_num 4 --linear_att_cache_size 16 --running_max_req_size 16
      --chunked_prefill_size 512 --max_total_token_num 8192 --max_req_total_len 4096 --batch_max_tokens 1024
      --pd_master_ip {master.host} --pd_master_port {master.port} --pd_trans_mode nccl --pd_kv_page_size 4096
      --enable_cpu_cache --cpu_cache_storage_size 8
  - name: decode
    ready: /liveness
    host: 127.0.0.2
    env: {CUDA_VISIBLE_DEVICES: "1"}
    command: >
      python -m lightllm.server.api_server --run_mode decode
      --model_dir {env.MODEL} --host {host} --port {port} --nccl_port {nccl_port} --tp 1 --disable_vision
      --linear_att_hash_page_size 256 --linear_att_page_block_num 4 --linear_att_cache_size 16 --running_max_req_size 16
      --chunked_prefill_size 512 --max_total_token_num 8192 --max_req_total_len 4096 --batch_max_tokens 1024
      --pd_master_ip {master.host} --pd_master_port {master.port} --pd_trans_mode nccl --pd_kv_page_size 4096
