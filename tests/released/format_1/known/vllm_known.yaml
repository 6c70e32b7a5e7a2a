# What vLLM 0.35.0 is known to do. docs/findings.md describes each, by the name that its reason begins with.
format: 1
known:
  - signature: state.copy-of-a-copy
    reason: "copy_of_a_copy: one step's block copies are chained, and made at once."
  - signature: state.window-of-repeated-token
    reason: "window_of_repeated_token: decode steps back into a block that it did not allocate."
  - signature: state.keyed-and-never-run
    reason: "keyed_and_never_run: a preemption by priority takes back a chunk, and leaves its keys."
  - signature: state.stored-after-reuse
    reason: "stored_after_reuse: the runner writes into a block before it waits for that block's store."
  - signature: state.checkpoint-over-live-state
    reason: "checkpoint_over_live_state: the runner's table keeps a draft block that the scheduler has moved."
  - signature: crash.AssertionError.kv_cache_manager.py:truncate_computed_blocks.2cf3
    reason: "short_window_hit: a hit of attention alone is taken although the window's is shorter."
  - signature: crash.KeyError.scheduler.py:_remove_pending_job.d01c
    reason: "stale_after_reset: after a reset of the host, window blocks that were freed are stored again."
  - signature: crash.own-reservation
    reason: "own_reservation: after a failed pull, a request's reservation is counted against its next load."
