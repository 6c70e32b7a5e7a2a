# The defects that are open at LightLLM 87881ae7. docs/findings.md describes them.
format: 1
known:
  - signature: token.first-token-handoff
    reason: The first token is queued as a view of a buffer that later prefill passes overwrite.
    when: [slow-transfers, concurrency]
  - signature: hit.reported.device.after-pause
    reason: Resuming after a pause overwrites prompt_cache_len.
    # A replay with a larger pool runs more requests at once, so with a disk it could end in the overflow below.
    when: [{any: [pauses, full-pool, storage]}]
  - signature: hit.reported.host.not-loaded
    reason: cpu_prompt_cache_len is set before the load is decided.
    when: [reuse]
  - signature: hit.reported.storage.as-fetched
    reason: disk_prompt_cache_len is all that was read from disk, whatever the GPU had and whether or not it was loaded.
    when: [reuse]
  - signature: crash.disk-queue-overflow
    reason: Requests that share pages each queue them for the disk, and nothing checks the queue's capacity.
    when: [reuse, concurrency]
