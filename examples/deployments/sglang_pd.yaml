# SGLang as a prefill worker, a decode worker and their router, on two GPUs. Set MODEL to the model's folder.
format: 1
api: sglang
mode: pd
processes:
  - name: prefill
    env: {CUDA_VISIBLE_DEVICES: "0"}
    command: >
      python -m sglang.launch_server --disaggregation-mode prefill --disaggregation-bootstrap-port {bootstrap_port}
      --model-path {env.MODEL} --host 127.0.0.1 --port {port} --nccl-port {nccl_port}
      --chunked-prefill-size 1024 --max-total-tokens 16384
  - name: decode
    env: {CUDA_VISIBLE_DEVICES: "1"}
    command: >
      python -m sglang.launch_server --disaggregation-mode decode
      --model-path {env.MODEL} --host 127.0.0.1 --port {port} --nccl-port {nccl_port}
      --chunked-prefill-size 1024 --max-total-tokens 16384
  - name: router
    command: >
      python -m sglang_router.launch_router --pd-disaggregation --host 127.0.0.1 --port {port}
      --prefill http://127.0.0.1:{prefill.port} {prefill.bootstrap_port} --decode http://127.0.0.1:{decode.port}
      --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
