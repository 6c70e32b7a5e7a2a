format: 1
api: lightllm
mode: pd
entry: master
ready: /readiness
start_seconds: 600
processes:
  - {name: master, command: "serve --port {port} --cache {dir}", ready: /liveness}
  - {name: worker, command: "serve --port {port} --nccl {nccl_port} --master {master.port}", env: {A: "{env.PATH}"}}
