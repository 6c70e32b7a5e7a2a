format: 1
title: LightLLM
policy: lightllm
introduction: >-
  These were seen in LightLLM's own router and backends, [on a CPU](lightllm.md). It has no releases, so commits are
  given, and a defect that has no fix was open at `87881ae7`. Replay one with `hybridcheck verify
  findings/lightllm/NAME.yaml --target lightllm:PATH`.
findings:
  - name: first_token
    summary: The decode node continues from another request's first token.
    effect: wrong tokens
    needs: PD, a busy prefill node, a slow or queued transfer
    cause: >-
      `_prefill_chuncked_handle_func` puts `next_token_id` into the request's last transfer task as a view of one of
      four pinned buffers. `torch.multiprocessing` queues share a tensor's memory, and the token is read only once the
      page has been written. Four more prefill passes in between overwrite it. `first_gen_token_logprob` is a view of
      the same kind.
    fix: "`first_gen_token_id = int(next_token_id)`."
    releases: ["87881ae7"]
    signatures:
      - signature: token.first-token-handoff
        when: [slow-transfers, concurrency]
  - name: disk_queue_overflow
    summary: The queue for the disk overflows.
    effect: crash
    needs: The disk cache, requests that share pages and end while the disk worker is busy
    cause: >-
      The queue has two entries for each CPU page and no check, but each request queues all of its pages, shared or not.
      The scheduler raises `ValueError`, or the count is overwritten and pages stay held for good.
    releases: ["87881ae7"]
    signatures:
      - signature: crash.disk-queue-overflow
        when: [reuse, concurrency]
  - name: hit_after_pause
    summary: A cold request that was paused reports a cache hit.
    effect: wrong report
    needs: A pause
    cause: Resuming after a pause overwrites `prompt_cache_len`.
    fix: Set `prompt_cache_len` only while the request has no output.
    releases: ["87881ae7"]
    signatures:
      - signature: hit.reported.device.after-pause
        when: [{any: [pauses, full-pool, storage]}]
  - name: hit_not_loaded
    summary: Pages that were found in the CPU cache and not loaded are reported as a hit.
    effect: wrong report
    needs: The CPU cache, a hit that is too short to load or finds no room
    cause: "`cpu_prompt_cache_len` is set before the load is decided."
    releases: ["87881ae7"]
    signatures:
      - signature: hit.reported.host.not-loaded
        when: [reuse]
  - name: disk_hit_as_fetched
    summary: The reported hit can be longer than the prompt.
    effect: wrong report
    needs: The disk cache
    cause: >-
      `disk_prompt_cache_len` is all that was read from disk, even what the GPU had or never loaded. The client is told
      the sum of the tiers.
    releases: ["87881ae7"]
    signatures:
      - signature: hit.reported.storage.as-fetched
        when: [reuse]
  - name: leaked_checkpoints
    summary: An abort or a pause between big pages fails an assertion.
    effect: crash
    needs: Linear attention, an abort or a pause
    cause: The request keeps its checkpoints.
    releases: ["3a15cb096"]
    fixed_in: "b0231dea8"
    public: https://github.com/ModelTC/LightLLM/pull/1348
    signatures:
      - signature: crash.AssertionError.infer_batch.py:free_a_req_mem.050b
  - name: short_index_buffer
    summary: The offload kernel reads past its index buffer.
    effect: crash
    needs: The CPU cache, a padded last page that is longer than `max_req_total_len` + 1024
    cause: The buffer is sized by the longest request, and not by the page.
    releases: ["7876db365"]
    fixed_in: "13c7017ae"
    public: https://github.com/ModelTC/LightLLM/pull/1372
    signatures:
      - signature: crash.out-of-bounds._copy_kv_buffer_to_cpu_cache
  - name: lost_page_crash
    summary: Releasing a request raises `IndexError` on the decode node.
    effect: crash
    needs: PD, a failed KV transfer or an abort
    cause: The request has no slots to release.
    releases: ["5d59e4907"]
    fixed_in: "9565289ad"
    public: https://github.com/ModelTC/LightLLM/pull/1393
    signatures:
      - signature: crash.IndexError.custom_kernel_utis.py:custom_cat.8bbf
        when: [{any: [failed-transfers, aborts]}]
  - name: decode_big_pages
    summary: A decode node fails an assertion as it caches a request.
    effect: crash
    needs: PD, big pages. It is in the launcher, so only `--model real` shows it
    cause: It inserts big pages, whose checkpoints it was never sent.
    releases: ["178c2d6e2"]
    fixed_in: "d045dbb89"
    signatures:
      - signature: crash.AssertionError.linear_att_radix_cache.py:_insert_helper
        when: [pd]
