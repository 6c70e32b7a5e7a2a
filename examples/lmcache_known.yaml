# Written from findings/lmcache.yaml by `make findings`. docs/findings.md describes each defect.
format: 1
include: [vllm_known.yaml]
known:
  - signature: state.late-store
    reason: 'late_store: A store reads a window or state block after vLLM has given it to another use.'
    families: [linear_full, window_full, linear_window_full, deepseek_v4]
  - signature: state.null-block-stored
    reason: 'null_block: vLLM''s null block is stored as a recurrent state or as a part of a window.'
    families: [linear_full, window_full, linear_window_full, deepseek_v4]
  - signature: state.other-adapter
    reason: 'other_adapter: A request is given KV that was computed under another LoRA adapter.'
    when: [lora]
  - signature: crash.freed-while-loading
    reason: 'aborted_load: A request that ends while it loads is reported as sent, which frees its blocks under the load.'
    when: [{any: [aborts, failed-transfers]}]
  - signature: crash.sent-after-freed
    reason: 'aborted_load: A request that ends while it loads is reported as sent, which frees its blocks under the load.'
  - signature: crash.blocked-loads
    reason: 'short_table: A load of a whole prompt fails if a group''s blocks hold one token each.'
    when: [full-pool, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null, value: 1}]}]
  - signature: crash.incompatible.resumed_req_ids
    reason: 'missing_field: The connector reads a field that vLLM 0.34 no longer has.'
    when: [host]
  - signature: crash.incompatible.get_kv_cache_spec_kind
    reason: 'missing_import: The connector imports a function that vLLM 0.35 no longer has.'
    when: [host]
