# Written from findings/lightllm.yaml by `make findings`. docs/findings.md describes each defect.
format: 1
known:
  - signature: token.first-token-handoff
    reason: 'first_token: The decode node continues from another request''s first token.'
    when: [slow-transfers, concurrency]
  - signature: crash.disk-queue-overflow
    reason: 'disk_queue_overflow: The queue for the disk overflows.'
    when: [reuse, concurrency]
  - signature: hit.reported.device.after-pause
    reason: 'hit_after_pause: A cold request that was paused reports a cache hit.'
    when: [{any: [pauses, full-pool, storage]}]
  - signature: hit.reported.host.not-loaded
    reason: 'hit_not_loaded: Pages that were found in the CPU cache and not loaded are reported as a hit.'
    when: [reuse]
  - signature: hit.reported.storage.as-fetched
    reason: 'disk_hit_as_fetched: The reported hit can be longer than the prompt.'
    when: [reuse]
