format: 1
title: SGLang's radix tree alone
policy: sglang
introduction: >-
  These were seen with both tree cores, [under hybridcheck's own scheduler](sglang.md#the-tree-alone).
findings:
  - name: over_promise
    summary: Storage promises a prefix although one pool's files are gone.
    effect: failed request
    needs: DeepSeek-V4, lost files
    cause: >-
      `query_storage_hit_length` looks at the KV's keys only. It is the scheduler's defect of that name, as DeepSeek-V4
      would meet it.
    releases: ["1.0.1"]
    public: https://github.com/sgl-project/sglang/pull/38634
    signatures:
      - signature: hit.over-promise
        when: [damage]
  - name: flipped_bit
    summary: A file with a flipped bit is restored as a hit.
    effect: wrong tokens
    needs: The `file` storage backend, a damaged file
    cause: "A design limit: the files have no checksum."
    releases: ["1.0.1"]
    signatures:
      - signature: state.damaged-file
        when: [damage]
  - name: uncounted_head
    summary: A new leaf's head needs three uses to reach the host instead of two.
    effect: lost hit
    needs: A sliding window, `write_through_selective`
    cause: The leaf is split at its window before its hit is counted.
    releases: ["1.0.1"]
    signatures:
      - signature: hit.lost.host.selective
        when: [{key: hicache_write_policy, value: write_through_selective, without: write_through}]
