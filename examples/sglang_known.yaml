# What SGLang 1.0.1 is known to do. docs/findings.md describes each.
format: 1
known:
  - signature: hit.over-promise
    reason: query_storage_hit_length looks at base keys only.
    when: [damage]
  - signature: state.damaged-file
    reason: The file backend has no checksum.
    when: [damage]
  - signature: hit.lost.host.selective
    reason: A new leaf is split before it is counted, so its head misses its first hit.
    when: [{key: hicache_write_policy, value: write_through_selective, without: write_through}]
