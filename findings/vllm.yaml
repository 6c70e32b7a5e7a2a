format: 1
title: vLLM
policy: vllm
introduction: >-
  These were seen in vLLM's own scheduler, GPU runner and connectors, [on a CPU](vllm.md). Replay one with `hybridcheck
  verify findings/vllm/NAME.yaml --target vllm --python EXE`.
findings:
  - name: window_of_repeated_token
    summary: A decode node reads one position of its sliding window from the null block.
    effect: wrong tokens
    needs: A sliding window, no recurrent layer, PD. Default options at real sizes are enough
    cause: >-
      The decode node allocates blocks as if all N prompt tokens were computed, and then computes the last one again.
      Where N - W + 1 is a multiple of the window's block size, the oldest position of that token's window is in the
      null block.
    fix: Let prefill stop one token short, as it does for recurrent layers.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: state.window-of-repeated-token
        when: [{any: [pd, host]}]
  - name: keyed_and_never_run
    summary: A preempted chunk's blocks stay in the prefix cache, although they were never computed.
    effect: wrong tokens
    needs: Priority scheduling, a full pool
    cause: >-
      `allocate_slots` hashes a chunk's blocks as the chunk is scheduled. A later request of the same step can preempt
      it, and the chunk is then taken back with its hashes left in place.
    fix: Evict the preempted request's blocks beyond its computed tokens.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    public: https://github.com/vllm-project/vllm/issues/57580
    signatures:
      - signature: state.keyed-and-never-run
        when: [priorities, concurrency]
  - name: half_saved_block
    summary: With a host buffer, NIXL sends a block as it was when it was allocated.
    effect: wrong tokens
    needs: "PD, `kv_buffer_device: cpu`, a prefill chunk that ends inside a block"
    cause: >-
      `_build_save_meta` copies a block to NIXL's host buffer in the step that allocates it, and not again when a later
      chunk fills it. Of a window it copies the last blocks, so one that is allocated for drafts can displace one that is
      sent.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: state.half-saved-block
        when: [pd, {key: kv_buffer_device, without: cuda}]
  - name: padded_first_token
    summary: A prompt of one token is padded with draft tokens, which its recurrent state takes in.
    effect: wrong tokens
    needs: Recurrent layers, speculative decoding, a prompt of one token
    cause: >-
      The request joins a batch that only decodes, and is padded with drafts. The GDN layers take those for its prompt.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: state.padded-first-token
        when: [drafts, concurrency]
  - name: uncut_short_prompt
    summary: A decode node applies a short prompt's last token to its state twice.
    effect: wrong tokens
    needs: Recurrent layers, three or more draft modules, PD, a prompt of fewer tokens than modules
    cause: >-
      `_num_prefill_backoff_tokens` is then 0, so prefill sends the state after the whole prompt, and decode computes
      the last token again.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: state.uncut-short-prompt
        when: [pd, {key: speculative_method, without: mtp}]
  - name: unkeyed_block
    summary: A prefix lookup reaches a block that has no hash yet.
    effect: crash
    needs: Recurrent layers, several draft modules, PD
    cause: >-
      A hash covers the drafts' lookahead, so a prompt's last blocks have none yet. `find_longest_cache_hit_per_group`
      bounds each group by the prompt's length alone, and raises `IndexError`. 0.34 hangs instead.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.IndexError.single_type_kv_cache_manager.py:find_longest_cache_hit.05ed
        families: [linear_full, linear_window_full]
        when: [{key: speculative_method, without: mtp}]
  - name: short_window_hit
    summary: A hit of the full-attention layers is taken although the window's hit is shorter.
    effect: crash
    needs: Recurrent layers, a window with shorter blocks, PD
    cause: >-
      `get_computed_blocks_for_connector` takes the full-attention hit, since the transfer will bring the state.
      `truncate_computed_blocks` then asserts that the window reaches as far.
    fix: Take the common hit where a window's is shorter.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.AssertionError.kv_cache_manager.py:truncate_computed_blocks.2cf3
        families: [linear_window_full]
        when: [{any: [pd, host]}, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
  - name: awaited_twice
    summary: The prefill engine dies if a request ends while it loads from the host.
    effect: crash
    needs: Mooncake's layerwise mode, CPU offloading
    cause: >-
      Mooncake keeps the request's blocks until it reports them sent, and the scheduler keeps them until the load ends.
      `_update_from_kv_xfer_finished` frees the request at the first report, and fails an assertion at the second.
    releases: ["0.36.0"]
    public: https://github.com/vllm-project/vllm/issues/46240
    signatures:
      - signature: crash.AssertionError.scheduler.py:_update_from_kv_xfer_finished.8aaf
        when: [pd, host, {key: mooncake_mode, value: layerwise, without: push}]
      # Beside a connector that a case names, each order of the two reports has a signature.
      - signature: crash.freed-while-loading
        when: [pd, host, {key: mooncake_mode, value: layerwise, without: push}]
      - signature: crash.sent-after-freed
        when: [pd, host, {key: mooncake_mode, value: layerwise, without: push}]
  - name: empty_pull
    summary: A pull of no blocks fails the others of its message, and their writes land in blocks that have been freed.
    effect: wrong tokens
    needs: Mooncake's layerwise mode, and a request that the decode node has cached or loads from elsewhere
    cause: >-
      Such a request's pull has an empty list of groups, and `_check_layerwise_coverage` raises `IndexError` on its
      answer. The receiver then fails every pull of that message, and prefill is not told. Under the policy `fail` those
      requests end with an error. Under `recompute` they run on while the writes arrive.
    fix: Skip the check for a pull that has no `local_block_ids`.
    releases: ["0.36.0"]
    signatures:
      - signature: crash.empty-pull
        when: [pd, {key: mooncake_mode, value: layerwise, without: push}]
  - name: layerwise_preemption
    summary: The prefill engine dies if it preempts a request.
    effect: crash
    needs: Mooncake's layerwise mode
    cause: "A design limit: the connector has no recovery for it, and raises."
    releases: ["0.36.0"]
    signatures:
      - signature: crash.RuntimeError.mooncake_connector.py:_build_layerwise_meta.ee14
        when: [pd, {key: mooncake_mode, value: layerwise, without: push}]
  - name: layerwise_failure
    summary: The prefill engine dies if a send fails.
    effect: crash
    needs: Mooncake's layerwise mode
    cause: "A design limit: the connector has no recovery for it, and raises."
    releases: ["0.36.0"]
    signatures:
      - signature: crash.RuntimeError.mooncake_connector.py:_finish_pending_send.35b0
        when: [pd, failed-transfers, {key: mooncake_mode, value: layerwise, without: push}]
  - name: write_never_comes
    summary: In push mode, a decode node is not told that a write has failed or will never start.
    effect: hang
    needs: PD with NIXL in push mode, and a failed write or an expired lease
    cause: Prefill gives the write up and tells nobody. The decode node's watchdog only logs.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    public: https://github.com/vllm-project/vllm/issues/48633
    signatures:
      - signature: crash.write-never-comes
        when: [pd, {key: nixl_mode, without: pull}]
  - name: chunk_of_nothing
    summary: A prefill chunk is cut back to no tokens at all.
    effect: hang
    needs: Recurrent layers, several draft modules, a chunk that ends just before the prompt does
    cause: >-
      `_mamba_block_aligned_split` stops the chunk at a block's edge, and `_clip_prefill_chunk_end` then cuts it back
      for the modules' lookahead. From the second time on, nothing is left of it.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: hang.no-progress
        families: [linear_full, linear_window_full]
        when: [{key: speculative_method, without: mtp}]
      - signature: crash.ended.error.timed-out
        families: [linear_full, linear_window_full]
        when: [pd, {key: speculative_method, without: mtp}]
  - name: no_room_for_hit
    summary: A request that would fit cold is never admitted with its partial hit.
    effect: hang
    needs: "`prefix_match_unit`, a pool that holds little more than one request of `max_model_len`"
    cause: >-
      For a partial hit, `get_num_blocks_to_allocate` counts the source block and its copy in each group, which the
      check at start-up does not. The hit is never given up.
    fix: Give the hit up when the pool is empty and the request still does not fit.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.no-room-for-hit
        when: [full-pool]
  - name: unreserved_copy
    summary: A load that ends inside a block reserves nothing for the copy that it then needs.
    effect: hang
    needs: "`prefix_match_unit`, concurrent loads that fill the pool"
    cause: >-
      `_request_remaining_blocks` leaves that block out. Once loaded, it is cached and has to be copied. Later loads
      have taken the room, and cannot be preempted.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.unreserved-copy
        when: [full-pool]
  - name: unreserved_window
    summary: A load reserves nothing for the blocks that its window needs next.
    effect: hang
    needs: A sliding window, concurrent loads that fill the pool
    cause: >-
      `get_num_blocks_to_allocate` caps a window's blocks, and then subtracts the length of the request's list, null
      blocks included. So a load past that cap reserves none. Later loads take the room, and cannot be preempted.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.unreserved-window
        when: [full-pool]
  - name: failed_load_at_head
    summary: A request whose load has failed holds no block, and stays ahead of those that do.
    effect: hang
    needs: "`kv_load_failure_policy: recompute`, a failed load, later loads that fill the pool"
    cause: >-
      `_update_waiting_for_remote_kv` frees the request's blocks and leaves it at the head of its queue. It has no room
      to be computed, so the scheduler stops there and never takes up the loads behind it.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.blocked-loads
        when: [failed-transfers, full-pool]
  - name: pool_without_drafts
    summary: A load is admitted only with spare blocks for drafts, which the smallest pool does not have.
    effect: hang
    needs: Speculative decoding, PD or offloading, a pool that holds just one request of `max_model_len`
    cause: Admission asks for `_spec_decode_step_blocks` to spare, which the check at start-up does not count.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.own-reservation
        when: [{any: [pd, host]}, drafts, full-pool]
  - name: crossed_admission
    summary: Each node fills its pool with requests that the other has no room for.
    effect: failed request
    needs: Mooncake, both pools full
    cause: >-
      Its proxy sends a request to both nodes at once, and they may admit in different orders. The requests time out
      after 480 s. If they are to be computed again, `failed_load_at_head` can then hang the decode node.
    releases: ["0.35.0", "0.36.0"]
    signatures:
      - signature: crash.ended.error.timed-out
        when: [pd, full-pool, concurrency]
      - signature: crash.blocked-loads
        when: [pd, full-pool, concurrency, {key: pd_connector, without: nixl}]
  - name: stopped_in_prefill
    summary: Mooncake sends nothing for a request whose first token is a stop token.
    effect: failed request
    needs: Mooncake, a stop token
    cause: >-
      `request_finished` takes every status but the length limit's for an abort. The decode node fails the request, or
      computes it again.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    public: https://github.com/vllm-project/vllm/pull/46008
    signatures:
      - signature: crash.ended.error.stopped-in-prefill
        when: [pd, stops]
  - name: cleared_after_stored
    summary: After a reset, KV events tell a router that the blocks of the next step are gone.
    effect: lost hit
    needs: "`SimpleCPUOffloadConnector`, KV events, `reset_prefix_cache(reset_connector=True)`"
    cause: >-
      The connector's pool announces its reset as `AllBlocksCleared`, which names no medium. The scheduler publishes
      that with the next step's events, after the GPU's `BlockStored`.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: accounting.count.blocks-that-its-KV-events-announce
        when: [host, evictions]
  - name: unloaded_window
    summary: A window block that a load left out is cached, with whatever it held before.
    effect: wrong tokens
    needs: "`SimpleCPUOffloadConnector`, a sliding window, several draft modules"
    cause: >-
      A load is given blocks for the window and for `extra_retained_tokens` before it. The connector's lookup covers
      only the window, so `update_state_after_alloc` skips the oldest block, which is then hashed like the rest.
      vLLM has fixed [the same gap](https://github.com/vllm-project/vllm/issues/56701) in `OffloadingConnector`.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: state.unloaded-window
        when: [host, {key: speculative_method, without: mtp}]
  - name: endless_stores
    summary: An engine with no request left keeps copying the same blocks to the host.
    effect: hang
    needs: "`SimpleCPUOffloadConnector`, `lazy_offload`, a host pool smaller than about two batches"
    cause: >-
      `_prepare_lazy_store_specs` stores each of the next `_target_free` blocks that the host lacks, and evicts those of
      its last store to make room. `has_pending_stores` is then never false, so the engine never rests. New requests are
      still served.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: crash.endless-stores
        when: [host]
  - name: moved_while_stored
    summary: The engine dies if a recurrent state's hash moves to another block while that state is stored.
    effect: crash
    needs: "`SimpleCPUOffloadConnector`, recurrent layers, partial hits, a chunk that ends inside a block"
    cause: >-
      The connector stores the state at the chunk's end, and reads the block's hash only when the store has ended. The
      request's next chunk has by then given that hash to a copy, in `move_block_hashes`, so `_process_store_completion`
      fails an assertion.
    releases: ["0.36.0"]
    signatures:
      - signature: crash.AssertionError.manager.py:_process_store_completion.a9e5
        families: [linear_full, linear_window_full]
        when: [host, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
  - name: pinned_window
    summary: A request that fits the pool alone is preempted for ever by its own stores.
    effect: hang
    needs: "`MooncakeStoreConnector`, a sliding window, chunked prefill, a pool that just holds the request"
    cause: >-
      Each store keeps every block of the request's table until it has ended, so those that leave the window are not
      free for the next chunk. The request is preempted, starts again, and stores the same chunk again.
    releases: ["0.36.0"]
    signatures:
      - signature: crash.pinned-window
        when: [host, full-pool]
  - name: whole_window
    summary: The offloading connector asks for one more block of a window than the GPU has kept.
    effect: lost hit
    needs: CPU offloading, a window that is one above a multiple of its block size
    cause: >-
      `get_sliding_window_size_in_chunks` asks for W tokens, and `reachable_block_mask` keeps the blocks of W - 1. So
      the host never hits at a prompt's end.
    releases: ["0.34.0", "0.35.0", "0.36.0"]
    signatures:
      - signature: hit.lost.host.whole-window
        when: [host, reuse]
  - name: stored_after_reuse
    summary: The runner writes into a block before it waits for that block's store.
    effect: wrong tokens
    needs: Recurrent layers, CPU offloading, a full pool
    cause: >-
      When a block with a pending store is handed out again, the connector has the worker wait for that store. But the
      runner zeroes new blocks and copies states into them before `pre_forward`, which waits. The host keeps the new
      bytes under the old hash.
    fix: Call `handle_preemptions` before `update_requests`.
    releases: ["0.34.0", "0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: state.stored-after-reuse
        when: [host]
  - name: checkpoint_over_live_state
    summary: A checkpoint is written over a request's live recurrent state.
    effect: wrong tokens
    needs: Speculative decoding, checkpoints inside a chunk
    cause: >-
      The runner exports a checkpoint from every chunk, and counts on a null block where none is wanted. The scheduler
      nulls a column as it moves a draft block on, and the runner's table never hears of that.
    fix: Export nothing into the live state's block.
    releases: ["0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: state.checkpoint-over-live-state
        when: [drafts, {key: prefill_checkpoint_alignment, without: null}]
  - name: copy_of_a_copy
    summary: One step's block copies are chained, and are made at once.
    effect: crash
    needs: Recurrent layers, `prefix_match_unit`
    cause: >-
      A request's private copy of a partly hit block is cached at once, so another request of that step gets a copy of
      the copy. On CUDA that fails the assertion "Chained block copies". 0.34 has no assertion, and gives wrong tokens.
    fix: Make the copies in order.
    releases: ["0.34.0", "0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: crash.AssertionError.utils.py:copy_kv_cache_blocks_inplace.9f62
        when: [reuse, concurrency]
      - signature: state.copy-of-a-copy
        when: [reuse, concurrency]
  - name: stale_after_reset
    summary: After a reset of the host cache, window blocks that were freed are stored again.
    effect: crash
    needs: A sliding window, CPU offloading, `reset_connector` while a request runs
    cause: >-
      The request then stores from its first chunk again. But the numbers of its freed window blocks were cleared only
      from its last store on, so one block is in the job twice, and `_remove_pending_job` raises. 0.36 refuses the
      case's options.
    fix: Keep each request's place in `reset`.
    releases: ["0.34.0", "0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: crash.KeyError.scheduler.py:_remove_pending_job.d01c
        when: [host, evictions]
  - name: own_reservation
    summary: After a failed pull, a request's reservation is counted against its own next load.
    effect: hang
    needs: "PD, CPU offloading, `kv_load_failure_policy: recompute`, a small pool"
    cause: >-
      The blocks that were reserved for the pull stay reserved when the request starts again. Its case passes on 0.36,
      but no change there was seen to be meant for it.
    fix: Leave the request's own out of `reserved_blocks`.
    releases: ["0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: crash.own-reservation
        when: [host, failed-transfers]
  - name: untaken_checkpoint
    summary: The scheduler counts on a checkpoint that the recurrent layers do not take.
    effect: lost hit
    needs: Checkpoints inside a chunk, a window with shorter blocks
    cause: >-
      `_mamba_block_aligned_split` judges a checkpoint by the shortest block of any group, and the recurrent group by
      its own. So the chunk is not cut, and no state is kept there.
    releases: ["0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: hit.lost.device.untaken-checkpoint
        families: [linear_window_full]
        when: [{key: prefill_checkpoint_alignment, without: null}, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
  - name: raised_send
    summary: A request never ends if one rank's Mooncake send raises.
    effect: hang
    needs: Mooncake, TP, a transfer call that raises
    cause: >-
      `_sender_worker` catches the error and answers with one that names no request. The cause was not traced further.
    releases: ["0.34.0", "0.35.0"]
    fixed_in: "0.36.0"
    signatures:
      - signature: hang.no-progress
        when: [pd, failed-transfers, {key: pd_connector, without: nixl}]
  - name: uncut_state
    summary: A recurrent state from the middle of a block is cached as the state at its end.
    effect: wrong tokens
    needs: Recurrent layers, a window with shorter blocks
    cause: >-
      `_mamba_block_aligned_split` cuts chunks by the shortest block of any group, so one can end inside a state's
      block. `MambaManager.cache_blocks` caches that block all the same.
    releases: ["0.34.0"]
    fixed_in: "0.35.0"
    signatures:
      - signature: state.uncut-state
  - name: pull_after_lease
    summary: A decode node pulls blocks that prefill has given to another request.
    effect: wrong tokens
    needs: PD with NIXL, a request that reaches the decode node after its lease
    cause: Nothing checks the lease as the blocks are pulled.
    releases: ["0.34.0"]
    fixed_in: "0.35.0"
    signatures:
      - signature: state.resumed.kv.handoff
        when: [pd, slow-transfers]
      - signature: state.resumed.window.handoff
        when: [pd, slow-transfers]
      - signature: state.resumed.conv.handoff
        when: [pd, slow-transfers]
      - signature: state.resumed.c4.handoff
        when: [pd, slow-transfers]
      - signature: state.cached.c4
        when: [pd, slow-transfers]
