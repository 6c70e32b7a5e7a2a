# Written from findings/vllm.yaml by `make findings`. docs/findings.md describes each defect.
format: 1
known:
  - signature: state.window-of-repeated-token
    reason: 'window_of_repeated_token: A decode node reads one position of its sliding window from the null block.'
    when: [{any: [pd, host]}]
  - signature: state.keyed-and-never-run
    reason: 'keyed_and_never_run: A preempted chunk''s blocks stay in the prefix cache, although they were never computed.'
    when: [priorities, concurrency]
  - signature: state.half-saved-block
    reason: 'half_saved_block: With a host buffer, NIXL sends a block as it was when it was allocated.'
    when: [pd, {key: kv_buffer_device, without: cuda}]
  - signature: state.padded-first-token
    reason: 'padded_first_token: A prompt of one token is padded with draft tokens, which its recurrent state takes in.'
    when: [drafts, concurrency]
  - signature: state.uncut-short-prompt
    reason: 'uncut_short_prompt: A decode node applies a short prompt''s last token to its state twice.'
    when: [pd, {key: speculative_method, without: mtp}]
  - signature: 'crash.IndexError.single_type_kv_cache_manager.py:find_longest_cache_hit.05ed'
    reason: 'unkeyed_block: A prefix lookup reaches a block that has no hash yet.'
    families: [linear_full, linear_window_full]
    when: [{key: speculative_method, without: mtp}]
  - signature: 'crash.AssertionError.kv_cache_manager.py:truncate_computed_blocks.2cf3'
    reason: 'short_window_hit: A hit of the full-attention layers is taken although the window''s hit is shorter.'
    families: [linear_window_full]
    when: [{any: [pd, host]}, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
  - signature: 'crash.AssertionError.scheduler.py:_update_from_kv_xfer_finished.8aaf'
    reason: 'awaited_twice: The prefill engine dies if a request ends while it loads from the host.'
    when: [pd, host, {key: mooncake_mode, without: push, value: layerwise}]
  - signature: crash.freed-while-loading
    reason: 'awaited_twice: The prefill engine dies if a request ends while it loads from the host.'
    when: [pd, host, {key: mooncake_mode, without: push, value: layerwise}]
  - signature: crash.sent-after-freed
    reason: 'awaited_twice: The prefill engine dies if a request ends while it loads from the host.'
    when: [pd, host, {key: mooncake_mode, without: push, value: layerwise}]
  - signature: crash.empty-pull
    reason: 'empty_pull: A pull of no blocks fails the others of its message, and their writes land in blocks that have been freed.'
    when: [pd, {key: mooncake_mode, without: push, value: layerwise}]
  - signature: 'crash.RuntimeError.mooncake_connector.py:_build_layerwise_meta.ee14'
    reason: 'layerwise_preemption: The prefill engine dies if it preempts a request.'
    when: [pd, {key: mooncake_mode, without: push, value: layerwise}]
  - signature: 'crash.RuntimeError.mooncake_connector.py:_finish_pending_send.35b0'
    reason: 'layerwise_failure: The prefill engine dies if a send fails.'
    when: [pd, failed-transfers, {key: mooncake_mode, without: push, value: layerwise}]
  - signature: crash.write-never-comes
    reason: 'write_never_comes: In push mode, a decode node is not told that a write has failed or will never start.'
    when: [pd, {key: nixl_mode, without: pull}]
  - signature: hang.no-progress
    reason: 'chunk_of_nothing: A prefill chunk is cut back to no tokens at all.'
    families: [linear_full, linear_window_full]
    when: [{key: speculative_method, without: mtp}]
  - signature: crash.ended.error.timed-out
    reason: 'chunk_of_nothing: A prefill chunk is cut back to no tokens at all.'
    families: [linear_full, linear_window_full]
    when: [pd, {key: speculative_method, without: mtp}]
  - signature: crash.no-room-for-hit
    reason: 'no_room_for_hit: A request that would fit cold is never admitted with its partial hit.'
    when: [full-pool]
  - signature: crash.unreserved-copy
    reason: 'unreserved_copy: A load that ends inside a block reserves nothing for the copy that it then needs.'
    when: [full-pool]
  - signature: crash.unreserved-window
    reason: 'unreserved_window: A load reserves nothing for the blocks that its window needs next.'
    when: [full-pool]
  - signature: crash.blocked-loads
    reason: 'failed_load_at_head: A request whose load has failed holds no block, and stays ahead of those that do.'
    when: [failed-transfers, full-pool]
  - signature: crash.own-reservation
    reason: 'pool_without_drafts: A load is admitted only with spare blocks for drafts, which the smallest pool does not have.'
    when: [{any: [pd, host]}, drafts, full-pool]
  - signature: crash.ended.error.timed-out
    reason: 'crossed_admission: Each node fills its pool with requests that the other has no room for.'
    when: [pd, full-pool, concurrency]
  - signature: crash.blocked-loads
    reason: 'crossed_admission: Each node fills its pool with requests that the other has no room for.'
    when: [pd, full-pool, concurrency, {key: pd_connector, without: nixl}]
  - signature: crash.ended.error.stopped-in-prefill
    reason: 'stopped_in_prefill: Mooncake sends nothing for a request whose first token is a stop token.'
    when: [pd, stops]
  - signature: accounting.count.blocks-that-its-KV-events-announce
    reason: 'cleared_after_stored: After a reset, KV events tell a router that the blocks of the next step are gone.'
    when: [host, evictions]
  - signature: state.unloaded-window
    reason: 'unloaded_window: A window block that a load left out is cached, with whatever it held before.'
    when: [host, {key: speculative_method, without: mtp}]
  - signature: crash.endless-stores
    reason: 'endless_stores: An engine with no request left keeps copying the same blocks to the host.'
    when: [host]
  - signature: 'crash.AssertionError.manager.py:_process_store_completion.a9e5'
    reason: 'moved_while_stored: The engine dies if a recurrent state''s hash moves to another block while that state is stored.'
    families: [linear_full, linear_window_full]
    when: [host, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
  - signature: crash.pinned-window
    reason: 'pinned_window: A request that fits the pool alone is preempted for ever by its own stores.'
    when: [host, full-pool]
  - signature: hit.lost.host.whole-window
    reason: 'whole_window: The offloading connector asks for one more block of a window than the GPU has kept.'
    when: [host, reuse]
  - signature: state.stored-after-reuse
    reason: 'stored_after_reuse: The runner writes into a block before it waits for that block''s store.'
    when: [host]
    fixed_in: 0.36.0
  - signature: state.checkpoint-over-live-state
    reason: 'checkpoint_over_live_state: A checkpoint is written over a request''s live recurrent state.'
    when: [drafts, {key: prefill_checkpoint_alignment, without: null}]
    fixed_in: 0.36.0
  - signature: 'crash.AssertionError.utils.py:copy_kv_cache_blocks_inplace.9f62'
    reason: 'copy_of_a_copy: One step''s block copies are chained, and are made at once.'
    when: [reuse, concurrency]
    fixed_in: 0.36.0
  - signature: state.copy-of-a-copy
    reason: 'copy_of_a_copy: One step''s block copies are chained, and are made at once.'
    when: [reuse, concurrency]
    fixed_in: 0.36.0
  - signature: 'crash.KeyError.scheduler.py:_remove_pending_job.d01c'
    reason: 'stale_after_reset: After a reset of the host cache, window blocks that were freed are stored again.'
    when: [host, evictions]
    fixed_in: 0.36.0
  - signature: crash.own-reservation
    reason: 'own_reservation: After a failed pull, a request''s reservation is counted against its own next load.'
    when: [host, failed-transfers]
    fixed_in: 0.36.0
  - signature: hit.lost.device.untaken-checkpoint
    reason: 'untaken_checkpoint: The scheduler counts on a checkpoint that the recurrent layers do not take.'
    families: [linear_window_full]
    when: [{key: prefill_checkpoint_alignment, without: null}, {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
    fixed_in: 0.36.0
  - signature: hang.no-progress
    reason: 'raised_send: A request never ends if one rank''s Mooncake send raises.'
    when: [pd, failed-transfers, {key: pd_connector, without: nixl}]
    fixed_in: 0.36.0
  - signature: state.uncut-state
    reason: 'uncut_state: A recurrent state from the middle of a block is cached as the state at its end.'
    fixed_in: 0.35.0
  - signature: state.resumed.kv.handoff
    reason: 'pull_after_lease: A decode node pulls blocks that prefill has given to another request.'
    when: [pd, slow-transfers]
    fixed_in: 0.35.0
  - signature: state.resumed.window.handoff
    reason: 'pull_after_lease: A decode node pulls blocks that prefill has given to another request.'
    when: [pd, slow-transfers]
    fixed_in: 0.35.0
  - signature: state.resumed.conv.handoff
    reason: 'pull_after_lease: A decode node pulls blocks that prefill has given to another request.'
    when: [pd, slow-transfers]
    fixed_in: 0.35.0
  - signature: state.resumed.c4.handoff
    reason: 'pull_after_lease: A decode node pulls blocks that prefill has given to another request.'
    when: [pd, slow-transfers]
    fixed_in: 0.35.0
  - signature: state.cached.c4
    reason: 'pull_after_lease: A decode node pulls blocks that prefill has given to another request.'
    when: [pd, slow-transfers]
    fixed_in: 0.35.0
