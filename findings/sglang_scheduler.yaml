format: 1
title: SGLang
policy: sglang
introduction: >-
  These were seen in SGLang's own scheduler, [on a CPU](sglang.md). Replay one with `hybridcheck verify
  findings/sglang_scheduler/NAME.yaml --target sglang --python EXE`.
findings:
  - name: retraction
    summary: A retracted request's Mamba state has one token applied twice.
    effect: wrong tokens
    needs: Mamba layers, PD, overlap scheduling
    cause: "`offload_kv_cache` saves the state after the step in flight, whose token is dropped and then applied again."
    fix: Process the last batch's result before retracting.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    public: https://github.com/sgl-project/sglang/pull/39743
    signatures:
      - signature: state.resumed.conv.retraction.ahead
        when: [pd, overlap]
  - name: mixed_chunk
    summary: A Mamba snapshot is cached under an earlier position than its own.
    effect: wrong tokens
    needs: Mamba layers, mixed chunks, pages of more than one token
    cause: >-
      Decode rows shorten a prefill chunk, so the next one starts off the grid. Its snapshot is counted from that start,
      and the tree rounds the key down.
    fix: Let `mamba_prefill_chunk_grid` cut on the grid without DCP too.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.resumed.conv.hit.mixed-chunks.ahead
        when: [{key: enable_mixed_chunk, without: false}, concurrency]
      # Where the prompts differ before the snapshot's own position. `dropped_snapshot` needs no prompt to be cut.
      - signature: state.resumed.conv.hit.mixed-chunks
        when: [{key: enable_mixed_chunk, without: false}, concurrency, {key: chunked_prefill_size, without: 8192}]
  - name: first_boundary
    summary: Two Mamba snapshots in a row go to one slot while a request decodes.
    effect: wrong tokens
    needs: Mamba layers, overlap scheduling
    cause: >-
      The tracking slot is switched by looking ahead from the previous decode step. If the first step ends on a boundary
      there is none, so the next snapshot overwrites it. If that later step is dropped, its state is cached under the
      earlier key.
    fix: Also switch when a completed boundary's slot is still the next one.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.first-boundary
        when: [overlap]
  - name: two_boundaries
    summary: Two speculative steps in a row put their Mamba snapshots in one slot.
    effect: wrong tokens
    needs: >-
      Mamba layers, speculative decoding, overlap scheduling, a `mamba_track_interval` below two steps of drafts. The
      default of 256 is safe
    cause: >-
      A step is launched before the last one's result switches the tracking slot. Start-up asks only for an interval of
      one step.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.two-boundaries
        when: [overlap, drafts]
  - name: unsent_window
    summary: A decode node caches window pages that it was never sent.
    effect: wrong tokens
    needs: A sliding window, PD, the decode radix cache
    cause: >-
      `window_tail_len` allocates up to a page more than `resume_units` sends, and the tree takes that page as live.
    fix: Send the whole tail.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.resumed.window.after-handoff
        when: [pd, {key: disaggregation_decode_enable_radix_cache, without: false}]
      - signature: state.resumed.window.handoff-and-hit
        when: [pd, {key: disaggregation_decode_enable_radix_cache, without: false}]
  - name: late_restore
    summary: A restore from the host overwrites the Mamba state that prefill has sent.
    effect: wrong tokens
    needs: Mamba layers, PD, HiCache on the decode node
    cause: >-
      The load-back also copies the prefix's state into the request's slot, which is the destination of prefill's
      transfer.
    fix: Leave that copy out on a decode node.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.resumed.conv.handoff-and-restore.behind
        when: [pd, host]
      - signature: state.resumed.conv.handoff-and-restore
        when: [pd, host]
  - name: unloaded_page
    summary: A decode step does not wait for another request's load.
    effect: wrong tokens
    needs: PD, HiCache on the decode node, a slow load
    cause: >-
      A load puts its pages in the tree before they land. Another request's insert is given them in place of its own.
    releases: ["1.0.1"]
    signatures:
      - signature: state.resumed.kv.after-handoff
        when: [pd, host, concurrency]
      - signature: state.draft-kv.after-handoff
        when: [pd, host, concurrency]
      - signature: state.resumed.kv.retraction
        when: [pd, host, concurrency, {any: [full-pool, pauses]}]
  - name: dropped_adapter
    summary: A retracted request is prefilled again without its LoRA adapter.
    effect: wrong tokens
    needs: "PD, LoRA, a retraction that the decode node cannot back up: `pause_generation`, or any on DeepSeek-V4"
    cause: >-
      `build_rebootstrap_payload` keeps the adapter's cache key and leaves out the adapter. So prefill computes with the
      base model, sends that, and caches it under the adapter's key.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.dropped-adapter
        when: [pd, lora]
  - name: flipped_bit
    summary: A file with a flipped bit is restored as a hit.
    effect: wrong tokens
    needs: The `file` storage backend, or UCM's, and a damaged file
    cause: "A design limit: the files have no checksum."
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: state.damaged-file
        when: [damage]
  - name: aborted_drafts
    summary: An aborted request gets tokens beyond its limit or its stop token.
    effect: wrong tokens
    needs: Speculative decoding, an abort
    cause: "`update_finish_state` returns early on an abort, before it cuts the output."
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: token.count.on-abort
        when: [drafts, aborts]
      - signature: token.past-stop.on-abort
        when: [drafts, aborts]
  - name: full_host
    summary: The scheduler cannot evict pages that admission counted on.
    effect: crash
    needs: "`write_back`, a full host pool"
    cause: Those pages can be neither written back nor dropped. A decode node fails the request instead.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: crash.RuntimeError.allocation.py:alloc_token_slots.e1d0
        when: [{key: hicache_write_policy, value: write_back, without: write_through}, full-pool]
      - signature: crash.RuntimeError.allocation.py:alloc_paged_token_slots_extend.e1d0
        when: [{key: hicache_write_policy, value: write_back, without: write_through}, full-pool]
      - signature: crash.ended.error.kv-eviction-insufficient
        when: [{key: hicache_write_policy, value: write_back, without: write_through}, full-pool]
  - name: state_slots
    summary: A request is admitted whose Mamba slots cannot then be had.
    effect: crash
    needs: Mamba layers, HiCache, very few slots
    cause: Admission counts on states that it cannot evict.
    releases: ["0.5.23", "1.0.1"]
    signatures:
      - signature: crash.StateSlotsExhausted.state_storage.py:acquire.fba1
        when: [host, full-pool]
      - signature: crash.AssertionError.mamba.py:finalize_match_result_in_cache.bfcd
        when: [host, full-pool]
  - name: load_never_started
    summary: After a restore that falls short, a partial load stays queued.
    effect: hang
    needs: PD, HiCache on the decode node
    cause: >-
      It stays until another request restores, and the node is never idle. If the next request needs the pages that it
      holds, that one hangs.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: crash.load-never-started
        when: [pd, host]
  - name: over_promise
    summary: A decode node promises a prefix whose Mamba state is not in storage.
    effect: failed request
    needs: Mamba layers, PD, storage on the decode node
    cause: "`query_storage_hit_length` looks at the KV's keys only. The request gets a 500."
    fix: Ask `batch_exists_v2` about the state too.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    public: https://github.com/sgl-project/sglang/pull/38634
    signatures:
      - signature: hit.over-promise
        when: [pd, storage]
  - name: short_load
    summary: A decode node promises a prefix before it knows that it can load it.
    effect: failed request
    needs: PD, HiCache on the decode node
    cause: >-
      A load of under 10 tokens, a full host pool or a refusal then fails the request. Its signature covers every failed
      restore but `over_promise`.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    public: https://github.com/sgl-project/sglang/pull/38634
    signatures:
      - signature: hit.unkept-promise
        when: [pd, host]
  - name: window_cap
    summary: With pages of one token, a decode node's window pool is too small for a prompt.
    effect: failed request
    needs: A sliding window, PD, pages of one token, `max_running_requests`, no decode radix cache
    cause: >-
      The pool is sized for one window of each request, but a request takes window slots for all of its prompt. A longer
      prompt than the pool is refused, and one that just fits is aborted as it decodes.
    fix: Do not use `SWARequestCapPoolConfigurator` there.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: crash.ended.error.request-exceeds-the
        families: [window_full, linear_window_full]
        when: [pd, {key: page_size, value: 1, without: 2}]
      - signature: crash.ended.error.out-of-memory
        families: [window_full, linear_window_full]
        when: [pd, {key: page_size, value: 1, without: 2}]
  - name: window_admission
    summary: With pages of one token, admission does not count the window pool.
    effect: failed request
    needs: A sliding window, PD, pages of one token
    cause: The request gets a 503 where it could have waited.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: crash.ended.error.swa-eviction-insufficient
        families: [window_full, linear_window_full]
        when: [pd, concurrency, full-pool]
  - name: last_request
    summary: The last request of a batch is aborted although it would fit alone.
    effect: failed request
    needs: A full pool
    cause: "`retract_decode` aborts it with a 500."
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: crash.ended.error.out-of-memory
        when: [concurrency, {any: [full-pool, pauses]}]
  - name: lost_draft_kv
    summary: A retracted request drafts from another's KV. Its tokens stay right.
    effect: slower
    needs: PD, EAGLE or DFlash, a retraction that the decode node backs up in `cpu_tensor`
    cause: "`offload_kv_cache` saves the target model's KV and not the draft model's."
    releases: ["0.5.23", "1.0.1"]
    public: https://github.com/sgl-project/sglang/pull/39749
    signatures:
      - signature: state.draft-kv.retraction
        when: [pd, drafts]
  - name: draft_of_first_rank
    summary: Every rank drafts from the first rank's share of the draft KV. Tokens stay right.
    effect: slower
    needs: MLA, TP, a draft model with MHA, the `file` storage backend
    cause: >-
      The draft's KV is sharded, but `should_backup` lets only the first rank write it, and `_get_suffixed_key` gives it
      no rank. The Mooncake backend keys it by rank.
    releases: ["0.5.23", "1.0.1"]
    signatures:
      - signature: state.draft-kv.other-rank
        families: [mla, deepseek_v4]
        when: [storage, drafts]
  - name: unbacked_anchor
    summary: Storage is not asked if the last page of a hit on the device has no copy on the host.
    effect: lost hit
    needs: "`write_back`, a storage backend"
    cause: >-
      `_prefetch_kvcache` takes a node with no backup for a sure miss, which holds only for write-through. Under
      `write_back`, any part of a stored prefix that a shorter request has computed again is such a node.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: hit.lost.storage.unbacked-anchor
        when: [storage, {key: hicache_write_policy, value: write_back, without: write_through}]
  - name: late_window
    summary: A window that a node gained after its backup is evicted with no copy.
    effect: lost hit
    needs: A sliding window, `write_back`. Only the Python tree core shows it
    cause: >-
      In `SWAComponent._evict_device_next_node`, a node whose full KV is on the host counts as backed up. Its Mamba
      state goes too.
    releases: ["0.5.23", "1.0.1"]
    signatures:
      - signature: hit.not-written-back.swa.kv-on-host
        when: [host]
      - signature: hit.not-written-back.linear_att_state.kv-on-host
        families: [linear_window_full]
        when: [host]
  - name: late_window_at_fork
    summary: A window that a node gained after its backup is not written through.
    effect: lost hit
    needs: A sliding window, a prompt that ends on a page's edge and leaves a cached path in its last page
    cause: >-
      Its new leaf is written through with one window behind it. A repeat resumes a page earlier, from a window that was
      never copied.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: hit.lost.host.late-window
        families: [window_full, linear_window_full, deepseek_v4]
        when: [host]
  - name: short_window
    summary: A decode node refuses a match that has no live window, although it needs none.
    effect: lost hit
    needs: A sliding window, PD, the decode radix cache
    cause: >-
      The window comes with the transfer from prefill. This is reported only where a longer prompt has cached the
      prefix.
    releases: ["0.5.22", "0.5.23", "1.0.1"]
    signatures:
      - signature: hit.lost.device.short-window
        when: [pd, reuse]
  - name: refused_load
    summary: A request whose load is refused resumes with no Mamba state.
    effect: wrong tokens
    needs: Mamba layers, HiCache, a load that finds no room
    cause: The request keeps its hit on the GPU, and its state is not copied.
    releases: ["0.5.22", "0.5.23"]
    fixed_in: "1.0.1"
    signatures:
      - signature: state.resumed.conv.hit
        when: [host, {any: [failed-transfers, full-pool]}]
  - name: ngram_handoff
    summary: A decode node with NGRAM drafts crashes on its first request.
    effect: crash
    needs: PD, NGRAM drafts
    cause: "`build_disagg_draft_input` has no branch for NGRAM."
    releases: ["0.5.22", "0.5.23"]
    fixed_in: "1.0.1"
    signatures:
      - signature: crash.AttributeError.overlap_utils.py:_maybe_init_ngram_bufs.2209
        when: [pd, drafts]
  - name: dropped_snapshot
    summary: A mixed batch drops its Mamba snapshots.
    effect: wrong tokens
    needs: Mamba layers, mixed chunks
    cause: The slot is cached although no snapshot was written to it.
    releases: ["0.5.22"]
    fixed_in: "0.5.23"
    public: https://github.com/sgl-project/sglang/issues/39342
    signatures:
      - signature: state.resumed.conv.hit.mixed-chunks
        when: [{key: enable_mixed_chunk, without: false}, concurrency]
  - name: sent_while_loading
    summary: A prefill node sends a prefix that it is still loading from the host.
    effect: wrong tokens
    needs: PD, HiCache, two requests with one prefix
    cause: The second request hits the first one's pages, and its transfer does not wait for their load.
    releases: ["0.5.22"]
    fixed_in: "0.5.23"
    public: https://github.com/sgl-project/sglang/issues/44070
    signatures:
      - signature: state.resumed.kv.handoff
        when: [pd, host]
