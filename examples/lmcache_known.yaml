format: 1
include: [vllm_known.yaml]
known:
  - signature: state.late-store
    reason: "late_store: a store reads a window or state block after vLLM has given it to another use."
    families: [linear_full, window_full, linear_window_full, deepseek_v4]
    when: [host]
  - signature: state.null-block-stored
    reason: "null_block: a chunk is stored although a part of it is vLLM's null block."
    families: [linear_full, window_full, linear_window_full, deepseek_v4]
    when: [host]
  - signature: crash.AssertionError.scheduler.py:_update_from_kv_xfer_finished.8aaf
    reason: "aborted_load: a request that ends while it loads is reported both as sent and as received."
    when: [host, {any: [aborts, failed-transfers]}]
  - signature: crash.freed-while-loading
    reason: "aborted_load: a request that ends while it loads is reported both as sent and as received."
    when: [host, {any: [aborts, failed-transfers]}]
  - signature: hit.undue.host
    reason: "other_adapter: x"
    when: [host, lora]
  - signature: state.resumed.kv.host-load
    reason: "other_adapter: x"
    when: [host, lora]
  - signature: state.resumed.window.handoff
    reason: "pull_after_lease: x"
    when: [pd, slow-transfers]
  - signature: state.resumed.kv.handoff
    reason: "pull_after_lease: x"
    when: [pd, slow-transfers]
  - signature: hang.no-progress
    reason: "raised_send: x"
    when: [pd, failed-transfers, {key: pd_connector, without: nixl}]
  - signature: state.cached.conv
    reason: "uncut_state: x"
    families: [linear_window_full]
    when: [{key: window_block_size, without: null}]
