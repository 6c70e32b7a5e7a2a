format: 1
title: LMCache
policy: vllm
introduction: >-
  These were seen in LMCache's multi-process connector and its server, [under vLLM 0.34.0 on a
  CPU](connectors.md#lmcache), with the field of `missing_field` supplied. Replay one with `hybridcheck verify
  findings/lmcache/NAME.yaml --target vllm --python EXE`, and the hooks of that page.
findings:
  - name: late_store
    summary: A store reads a window or state block after vLLM has given it to another use.
    effect: wrong tokens
    needs: >-
      A sliding window or recurrent layers, a store that lags the engine by two steps. How often a GPU lags so far is
      not known
    cause: >-
      A store pins nothing until its request ends, and is awaited only on a preemption. But vLLM frees window and state
      blocks in mid-request. The other bytes are then kept under the old key.
    releases: ["0.5.7.post1"]
    signatures:
      - signature: state.late-store
        families: [linear_full, window_full, linear_window_full, deepseek_v4]
  - name: null_block
    summary: vLLM's null block is stored as a recurrent state or as a part of a window.
    effect: wrong tokens
    needs: >-
      Recurrent layers and a server without `--separate-object-groups`; or a window with shorter blocks than a chunk, on
      a decode node
    cause: >-
      `all_null_chunk_masks` skips a chunk only if all of an object group's blocks are null. LMCache asks for that flag
      with recurrent layers, but its connector accepts a server without it.
    releases: ["0.5.7.post1"]
    signatures:
      - signature: state.null-block-stored
        families: [linear_full, window_full, linear_window_full, deepseek_v4]
  - name: other_adapter
    summary: A request is given KV that was computed under another LoRA adapter.
    effect: wrong tokens
    needs: LoRA
    cause: "`LMCacheMPRequestTracker` keys a chunk by its tokens, its media and the cache salt, and not by the adapter."
    releases: ["0.5.7.post1"]
    public: https://github.com/vllm-project/vllm/issues/44250
    signatures:
      - signature: state.other-adapter
        when: [lora]
  - name: aborted_load
    summary: A request that ends while it loads is reported as sent, which frees its blocks under the load.
    effect: crash
    needs: An abort or a failure during a load, LMCache's own or a PD connector's
    cause: >-
      `request_finished` always asks to keep the blocks, and `get_finished` then reports the request as sent at once.
      The load overwrites blocks that another request may have, and whichever report comes second fails `assert req_id
      in self.requests`.
    releases: ["0.5.7.post1"]
    public: https://github.com/LMCache/LMCache/pull/4939
    signatures:
      - signature: crash.freed-while-loading
        when: [{any: [aborts, failed-transfers]}]
      - signature: crash.sent-after-freed
  - name: short_table
    summary: A load of a whole prompt fails if a group's blocks hold one token each.
    effect: lost hit
    needs: Blocks of one token, a prompt of whole chunks
    cause: >-
      vLLM is told to load all but the last token, and allocates no block for that one. The server wants blocks for
      whole chunks, and skips the load. In a full pool, vLLM's `failed_load_at_head` then hangs the engine.
    releases: ["0.5.7.post1"]
    signatures:
      - signature: crash.blocked-loads
        when: [full-pool, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, value: 1, without: null}]}]
  - name: missing_field
    summary: The connector reads a field that vLLM 0.34 no longer has.
    effect: crash
    needs: vLLM 0.34
    cause: >-
      `_process_cached_requests` reads `CachedRequestData.resumed_req_ids` as soon as a request runs for a second step.
    releases: ["0.5.7.post1"]
    signatures:
      - signature: crash.incompatible.resumed_req_ids
        when: [host]
  - name: missing_import
    summary: The connector imports a function that vLLM 0.35 no longer has.
    effect: crash
    needs: vLLM 0.35 or later
    cause: >-
      It imports `get_kv_cache_spec_kind`. Under the connector's bare name, vLLM catches the error and uses a connector
      of its own, which has no support for hybrid models.
    releases: ["0.5.7.post1"]
    signatures:
      - signature: crash.incompatible.get_kv_cache_spec_kind
        when: [host]
