# Those that LightLLM has fixed. `check` must not lay one to an earlier commit whose base cannot run its case.
format: 1
known:
  - signature: crash.AssertionError.infer_batch.py:free_a_req_mem.050b
    reason: An abort or a pause between big pages keeps its checkpoints.
  - signature: crash.out-of-bounds._copy_kv_buffer_to_cpu_cache
    reason: The offload's index buffer is too short for a padded tail page.
  - signature: crash.IndexError.custom_kernel_utis.py:custom_cat.8bbf
    reason: A request that was aborted, or whose KV transfer failed, has no slots to release.
    when: [{any: [failed-transfers, aborts]}]
  - signature: crash.AssertionError.linear_att_radix_cache.py:_insert_helper
    reason: A decode node inserts big pages, whose checkpoints it was never sent.
    when: [pd]
