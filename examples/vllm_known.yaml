# What vLLM 0.35.0 and 0.36.0 are known to do. docs/findings.md has each, by the name that its reason begins with.
format: 1
known:
  - signature: state.half-saved-block
    reason: "half_saved_block: with a host buffer, NIXL saves a block when it is allocated, and not when it is filled."
    when: [pd, {key: kv_buffer_device, without: cuda}]
  - signature: state.padded-first-token
    reason: "padded_first_token: a prompt of one token is padded with drafts, which its recurrent state takes in."
    when: [drafts, concurrency]
  - signature: state.uncut-short-prompt
    reason: "uncut_short_prompt: prefill sends the state after a whole prompt, and decode takes in its last token again."
    when: [pd, {key: speculative_method, without: mtp}]
  - signature: crash.IndexError.single_type_kv_cache_manager.py:find_longest_cache_hit.05ed
    reason: "unkeyed_block: the lookup of a window or a state reaches a block that has no key yet."
    families: [linear_full, linear_window_full]
    when: [{key: speculative_method, without: mtp}]
  - signature: hang.no-progress
    reason: "chunk_of_nothing: a chunk that must stop at a block's edge is cut back for the draft modules."
    families: [linear_full, linear_window_full]
    when: [{key: speculative_method, without: mtp}]
  - signature: crash.write-never-comes
    reason: "write_never_comes: in push mode, decode is not told of a write that has failed or will never start."
    when: [pd, {key: nixl_mode, without: pull}]
  - signature: crash.AssertionError.utils.py:copy_kv_cache_blocks_inplace.9f62
    reason: "copy_of_a_copy: one step's block copies are chained, and made at once."
    when: [reuse, concurrency]
  - signature: state.window-of-repeated-token
    reason: "window_of_repeated_token: decode steps back into a block that it did not allocate."
    when: [{any: [pd, host]}]
  - signature: state.keyed-and-never-run
    reason: "keyed_and_never_run: a preemption by priority takes back a chunk, and leaves its keys."
    when: [priorities, concurrency]
  - signature: state.stored-after-reuse
    reason: "stored_after_reuse: the runner writes into a block before it waits for that block's store."
    when: [host]
  - signature: state.checkpoint-over-live-state
    reason: "checkpoint_over_live_state: the runner's table keeps a draft block that the scheduler has moved."
    when: [drafts, {key: prefill_checkpoint_alignment, without: null}]
  - signature: crash.AssertionError.kv_cache_manager.py:truncate_computed_blocks.2cf3
    reason: "short_window_hit: a hit of attention alone is taken although the window's is shorter."
    families: [linear_window_full]
    when: [{any: [pd, host]},
      {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
  - signature: crash.KeyError.scheduler.py:_remove_pending_job.d01c
    reason: "stale_after_reset: after a reset of the host, window blocks that were freed are stored again."
    when: [host, evictions]
  - signature: crash.own-reservation
    reason: "own_reservation: after a failed pull, a request's reservation is counted against its next load."
    when: [host, failed-transfers]
  - signature: crash.own-reservation
    reason: "pool_without_drafts: a load is admitted only with blocks for drafts, which the smallest pool does not have."
    when: [{any: [pd, host]}, drafts, full-pool]
  - signature: crash.no-room-for-hit
    reason: "no_room_for_hit: a partial hit needs its source and a copy, which the smallest pool does not have."
    when: [full-pool]
  - signature: crash.unreserved-copy
    reason: "unreserved_copy: a load that ends inside a block reserves nothing for the copy that it then needs."
    when: [full-pool]
  - signature: crash.unreserved-window
    reason: "unreserved_window: a load reserves nothing for the blocks that its window needs next."
    when: [full-pool]
  - signature: crash.blocked-loads
    reason: "failed_load_at_head: a request whose load has failed holds no block, and stays ahead of those that do."
    when: [failed-transfers, full-pool]
  - signature: crash.ended.error.timed-out
    reason: "crossed_admission: with Mooncake, each node fills its pool with requests that the other has no room for."
    when: [pd, full-pool, concurrency]
  - signature: crash.ended.error.stopped-in-prefill
    reason: "stopped_in_prefill: Mooncake sends nothing for a request whose first token is a stop token."
    when: [pd, stops]
  - signature: crash.RuntimeError.mooncake_connector.py:_build_layerwise_meta.ee14
    reason: "layerwise_preemption: in Mooncake's layerwise mode, the prefill engine dies if it preempts a request."
    when: [pd, {key: mooncake_mode, value: layerwise, without: push}]
  - signature: crash.RuntimeError.mooncake_connector.py:_finish_pending_send.35b0
    reason: "layerwise_failure: in Mooncake's layerwise mode, the prefill engine dies if a send fails."
    when: [pd, failed-transfers, {key: mooncake_mode, value: layerwise, without: push}]
  - signature: crash.AssertionError.scheduler.py:_update_from_kv_xfer_finished.8aaf
    reason: "awaited_twice: in Mooncake's layerwise mode, the prefill engine dies if a request ends during a host load."
    when: [pd, host, {key: mooncake_mode, value: layerwise, without: push}]
  - signature: hit.lost.host.whole-window
    reason: "whole_window: the connector asks for one block more of a window than the device has kept."
    when: [host, reuse]
  - signature: hit.lost.device.untaken-checkpoint
    reason: "untaken_checkpoint: the scheduler counts on a checkpoint that the recurrent group does not take."
    families: [linear_window_full]
    when: [{key: prefill_checkpoint_alignment, without: null},
      {any: [{key: prefix_match_unit, without: null}, {key: window_block_size, without: null}]}]
