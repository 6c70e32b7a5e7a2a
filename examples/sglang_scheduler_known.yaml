# What SGLang 1.0.1's scheduler is known to do. docs/findings.md describes each, by the name that its reason begins with.
format: 1
known:
  - signature: state.resumed.conv.hit.mixed-chunks.ahead
    reason: "mixed_chunk: a snapshot is counted from a chunk that starts off the grid."
    when: [{key: enable_mixed_chunk, without: false}, concurrency]
  - signature: state.resumed.conv.retraction.ahead
    reason: "retraction: the state is saved after a step whose token is dropped."
    when: [pd, overlap]
  - signature: state.resumed.window.after-handoff
    reason: "unsent_window: decode caches window pages that it was not sent."
    when: [pd, {key: disaggregation_decode_enable_radix_cache, without: false}]
  - signature: state.resumed.window.handoff-and-hit
    reason: "unsent_window, with pages of one token."
    when: [pd, {key: disaggregation_decode_enable_radix_cache, without: false}]
  - signature: state.resumed.conv.handoff-and-restore.behind
    reason: "late_restore: a restore overwrites the state that prefill sent."
    when: [pd, host]
  - signature: state.resumed.conv.handoff-and-restore
    reason: "late_restore, of a prefix that is shorter than the convolution."
    when: [pd, host]
  - signature: hit.over-promise
    reason: "over_promise: query_storage_hit_length looks at base keys only."
    when: [pd, storage]
  - signature: state.first-boundary
    reason: "first_boundary: two decode snapshots in a row go to one slot."
    when: [overlap]
  - signature: state.two-boundaries
    reason: "two_boundaries: two steps of drafts in a row put their snapshots in one slot."
    when: [overlap, drafts]
  - signature: hit.lost.device.short-window
    reason: "short_window: decode refuses a match that has no window, although it needs none."
    when: [pd, reuse]
  - signature: state.resumed.kv.after-handoff
    reason: "unloaded_page: a decode step does not wait for another request's load."
    when: [pd, host, concurrency]
  - signature: hit.unkept-promise
    reason: "short_load: a restore that falls short fails the request."
    when: [pd, host]
  - signature: crash.load-never-started
    reason: "load_never_started: a restore that falls short leaves its load queued."
    when: [pd, host]
  - signature: crash.ended.error.out-of-memory
    reason: "last_request: aborted although it would fit alone."
    when: [concurrency, {any: [full-pool, pauses]}]
  - signature: crash.ended.error.swa-eviction-insufficient
    reason: "window_admission: the window pool is not counted with pages of one."
    families: [window_full, linear_window_full]
    when: [pd, concurrency, full-pool]
  - signature: crash.ended.error.request-exceeds-the
    reason: "window_cap: with pages of one, the window pool is too small for a prompt."
    families: [window_full, linear_window_full]
    when: [pd, {key: page_size, value: 1, without: 2}]
  - signature: crash.ended.error.out-of-memory
    reason: "window_cap, where the prompt just fits and its first decode step does not."
    families: [window_full, linear_window_full]
    when: [pd, {key: page_size, value: 1, without: 2}]
  - signature: state.draft-kv.retraction
    reason: "lost_draft_kv: a decode node saves the target's KV of a request that it retracts, and not the draft model's."
    when: [pd, drafts]
  - signature: state.draft-kv.other-rank
    reason: "draft_of_first_rank: beside MLA, the file backend stores only the first rank's share of a draft model's KV."
    families: [mla, deepseek_v4]
    when: [storage, drafts]
  - signature: hit.not-written-back.swa.kv-on-host
    reason: "late_window: under write_back, a window that a node gained after its backup is evicted with no copy."
    when: [host]
  - signature: hit.not-written-back.linear_att_state.kv-on-host
    reason: "late_window: and the node's state goes with it."
    families: [linear_window_full]
    when: [host]
  - signature: hit.lost.host.late-window
    reason: "late_window_at_fork: a window that a node gained after its backup is not written through."
    families: [window_full, linear_window_full, deepseek_v4]
    when: [host]
  - signature: crash.RuntimeError.allocation.py:alloc_token_slots.e1d0
    reason: "full_host: write_back cannot evict what admission counted on."
    when: [{key: hicache_write_policy, value: write_back, without: write_through}, full-pool]
  - signature: crash.RuntimeError.allocation.py:alloc_paged_token_slots_extend.e1d0
    reason: "full_host, with pages of several tokens."
    when: [{key: hicache_write_policy, value: write_back, without: write_through}, full-pool]
  - signature: crash.ended.error.kv-eviction-insufficient
    reason: "full_host, on a decode node, which fails the request."
    when: [{key: hicache_write_policy, value: write_back, without: write_through}, full-pool]
  - signature: crash.StateSlotsExhausted.state_storage.py:acquire.fba1
    reason: "state_slots: admission counts on states that it cannot evict."
    when: [host, full-pool]
  - signature: token.count.on-abort
    reason: "aborted_drafts: an abort skips the cut at the limit."
    when: [drafts, aborts]
  - signature: token.past-stop.on-abort
    reason: "aborted_drafts: and the cut at the stop token."
    when: [drafts, aborts]
  - signature: state.dropped-adapter
    reason: "dropped_adapter: a retracted request is prefilled again without its LoRA adapter."
    when: [pd, lora]
  - signature: state.damaged-file
    reason: "flipped_bit: the file backend has no checksum."
    when: [damage]
