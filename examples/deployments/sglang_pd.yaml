# SGLang as a prefill worker, a decode worker and their router, on two GPUs. Set MODEL to the model's folder.
# It needs two things that SGLang's requirements lack: the transfer engine (`mooncake-transfer-engine`), and the
# `sgl-router` binary, which is built from SGLang's repository. The transfer engine's ports are not bound to loopback.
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
    ready: /readiness
    command: >
      sgl-router --model-id {env.MODEL} --no-tokenizer --host 127.0.0.1 --port {port}
      --worker-urls http://127.0.0.1:{prefill.port} http://127.0.0.1:{decode.port}
