format: 1
title: llama-server
introduction: >-
  `fuzz` finds both on conda-forge's build, with a tiny Qwen3.5 on a CPU. Replay one with `hybridcheck verify
  findings/llama_server/NAME.yaml --launch "llama-server ... -np 1 --slot-save-path {dir}"`.
findings:
  - name: slot_restore
    summary: A request resumes from a checkpoint of the prompt that a restored slot replaced.
    effect: wrong tokens
    needs: A recurrent model, a slot restore
    cause: Restoring a slot leaves the checkpoints of the prompt that it replaced.
    releases: ["b9222"]
    signatures:
      - signature: diverged.slot-restore
  - name: exact_repeat
    summary: The server aborts on a prompt that is exactly what its slot holds.
    effect: crash
    needs: A recurrent model
    cause: It steps back one token, which a recurrent state cannot do.
    releases: ["b9222"]
    public: https://github.com/ggml-org/llama.cpp/issues/23206
    signatures:
      - signature: crash.server-died
