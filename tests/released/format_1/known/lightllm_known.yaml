# The defects that are open at LightLLM 87881ae7. docs/findings.md describes them.
format: 1
known:
  - signature: token.first-token-handoff
    reason: The first token is queued as a view of a buffer that later prefill passes overwrite.
  - signature: hit.reported.device.after-pause
    reason: Resuming after a pause overwrites prompt_cache_len.
  - signature: hit.reported.host.not-loaded
    reason: cpu_prompt_cache_len is set before the load is decided.
  - signature: hit.reported.storage.as-fetched
    reason: disk_prompt_cache_len is all that was read from disk, whatever the GPU had and whether or not it was loaded.
  - signature: crash.disk-queue-overflow
    reason: Requests that share pages each queue them for the disk, and nothing checks the queue's capacity.
