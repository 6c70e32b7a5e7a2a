# Written from findings/sglang_scheduler.yaml by `make findings`. docs/findings.md describes each defect.
format: 1
known:
  - signature: state.resumed.conv.retraction.ahead
    reason: 'retraction: A retracted request''s Mamba state has one token applied twice.'
    when: [pd, overlap]
  - signature: state.resumed.conv.hit.mixed-chunks.ahead
    reason: 'mixed_chunk: A Mamba snapshot is cached under an earlier position than its own.'
    when: [{key: enable_mixed_chunk, without: false}, concurrency]
  - signature: state.resumed.conv.hit.mixed-chunks
    reason: 'mixed_chunk: A Mamba snapshot is cached under an earlier position than its own.'
    when: [{key: enable_mixed_chunk, without: false}, concurrency, {key: chunked_prefill_size, without: 8192}]
  - signature: state.first-boundary
    reason: 'first_boundary: Two Mamba snapshots in a row go to one slot while a request decodes.'
    when: [overlap]
  - signature: state.two-boundaries
    reason: 'two_boundaries: Two speculative steps in a row put their Mamba snapshots in one slot.'
    when: [overlap, drafts]
  - signature: state.resumed.window.after-handoff
    reason: 'unsent_window: A decode node caches window pages that it was never sent.'
    when: [pd, {key: disaggregation_decode_enable_radix_cache, without: false}]
  - signature: state.resumed.window.handoff-and-hit
    reason: 'unsent_window: A decode node caches window pages that it was never sent.'
    when: [pd, {key: disaggregation_decode_enable_radix_cache, without: false}]
  - signature: state.resumed.conv.handoff-and-restore.behind
    reason: 'late_restore: A restore from the host overwrites the Mamba state that prefill has sent.'
    when: [pd, host]
  - signature: state.resumed.conv.handoff-and-restore
    reason: 'late_restore: A restore from the host overwrites the Mamba state that prefill has sent.'
    when: [pd, host]
  - signature: state.resumed.kv.after-handoff
    reason: 'unloaded_page: A decode step does not wait for another request''s load.'
    when: [pd, host, concurrency]
  - signature: state.draft-kv.after-handoff
    reason: 'unloaded_page: A decode step does not wait for another request''s load.'
    when: [pd, host, concurrency]
  - signature: state.resumed.kv.retraction
    reason: 'unloaded_page: A decode step does not wait for another request''s load.'
    when: [pd, host, concurrency, {any: [full-pool, pauses]}]
  - signature: state.dropped-adapter
    reason: 'dropped_adapter: A retracted request is prefilled again without its LoRA adapter.'
    when: [pd, lora]
  - signature: state.damaged-file
    reason: 'flipped_bit: A file with a flipped bit is restored as a hit.'
    when: [damage]
  - signature: token.count.on-abort
    reason: 'aborted_drafts: An aborted request gets tokens beyond its limit or its stop token.'
    when: [drafts, aborts]
  - signature: token.past-stop.on-abort
    reason: 'aborted_drafts: An aborted request gets tokens beyond its limit or its stop token.'
    when: [drafts, aborts]
  - signature: 'crash.RuntimeError.allocation.py:alloc_token_slots.e1d0'
    reason: 'full_host: The scheduler cannot evict pages that admission counted on.'
    when: [{key: hicache_write_policy, without: write_through, value: write_back}, full-pool]
  - signature: 'crash.RuntimeError.allocation.py:alloc_paged_token_slots_extend.e1d0'
    reason: 'full_host: The scheduler cannot evict pages that admission counted on.'
    when: [{key: hicache_write_policy, without: write_through, value: write_back}, full-pool]
  - signature: crash.ended.error.kv-eviction-insufficient
    reason: 'full_host: The scheduler cannot evict pages that admission counted on.'
    when: [{key: hicache_write_policy, without: write_through, value: write_back}, full-pool]
  - signature: 'crash.StateSlotsExhausted.state_storage.py:acquire.fba1'
    reason: 'state_slots: A request is admitted whose Mamba slots cannot then be had.'
    when: [host, full-pool]
  - signature: 'crash.AssertionError.mamba.py:finalize_match_result_in_cache.bfcd'
    reason: 'state_slots: A request is admitted whose Mamba slots cannot then be had.'
    when: [host, full-pool]
  - signature: crash.load-never-started
    reason: 'load_never_started: After a restore that falls short, a partial load stays queued.'
    when: [pd, host]
  - signature: hit.over-promise
    reason: 'over_promise: A decode node promises a prefix whose Mamba state is not in storage.'
    when: [pd, storage]
  - signature: hit.unkept-promise
    reason: 'short_load: A decode node promises a prefix before it knows that it can load it.'
    when: [pd, host]
  - signature: crash.ended.error.request-exceeds-the
    reason: 'window_cap: With pages of one token, a decode node''s window pool is too small for a prompt.'
    families: [window_full, linear_window_full]
    when: [pd, {key: page_size, without: 2, value: 1}]
  - signature: crash.ended.error.out-of-memory
    reason: 'window_cap: With pages of one token, a decode node''s window pool is too small for a prompt.'
    families: [window_full, linear_window_full]
    when: [pd, {key: page_size, without: 2, value: 1}]
  - signature: crash.ended.error.swa-eviction-insufficient
    reason: 'window_admission: With pages of one token, admission does not count the window pool.'
    families: [window_full, linear_window_full]
    when: [pd, concurrency, full-pool]
  - signature: crash.ended.error.out-of-memory
    reason: 'last_request: The last request of a batch is aborted although it would fit alone.'
    when: [concurrency, {any: [full-pool, pauses]}]
  - signature: state.draft-kv.retraction
    reason: 'lost_draft_kv: A retracted request drafts from another''s KV. Its tokens stay right.'
    when: [pd, drafts]
  - signature: state.draft-kv.other-rank
    reason: 'draft_of_first_rank: Every rank drafts from the first rank''s share of the draft KV. Tokens stay right.'
    families: [mla, deepseek_v4]
    when: [storage, drafts]
  - signature: hit.lost.storage.unbacked-anchor
    reason: 'unbacked_anchor: Storage is not asked if the last page of a hit on the device has no copy on the host.'
    when: [storage, {key: hicache_write_policy, without: write_through, value: write_back}]
  - signature: hit.not-written-back.swa.kv-on-host
    reason: 'late_window: A window that a node gained after its backup is evicted with no copy.'
    when: [host]
  - signature: hit.not-written-back.linear_att_state.kv-on-host
    reason: 'late_window: A window that a node gained after its backup is evicted with no copy.'
    families: [linear_window_full]
    when: [host]
  - signature: hit.lost.host.late-window
    reason: 'late_window_at_fork: A window that a node gained after its backup is not written through.'
    families: [window_full, linear_window_full, deepseek_v4]
    when: [host]
  - signature: hit.lost.device.short-window
    reason: 'short_window: A decode node refuses a match that has no live window, although it needs none.'
    when: [pd, reuse]
  - signature: state.resumed.conv.hit
    reason: 'refused_load: A request whose load is refused resumes with no Mamba state.'
    when: [host, {any: [failed-transfers, full-pool]}]
    fixed_in: 1.0.1
  - signature: 'crash.AttributeError.overlap_utils.py:_maybe_init_ngram_bufs.2209'
    reason: 'ngram_handoff: A decode node with NGRAM drafts crashes on its first request.'
    when: [pd, drafts]
    fixed_in: 1.0.1
  - signature: state.resumed.conv.hit.mixed-chunks
    reason: 'dropped_snapshot: A mixed batch drops its Mamba snapshots.'
    when: [{key: enable_mixed_chunk, without: false}, concurrency]
    fixed_in: 0.5.23
  - signature: state.resumed.kv.handoff
    reason: 'sent_while_loading: A prefill node sends a prefix that it is still loading from the host.'
    when: [pd, host]
    fixed_in: 0.5.23
