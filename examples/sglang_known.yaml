# Written from findings/sglang.yaml by `make findings`. docs/findings.md describes each defect.
format: 1
known:
  - signature: hit.over-promise
    reason: 'over_promise: Storage promises a prefix although one pool''s files are gone.'
    when: [damage]
  - signature: state.damaged-file
    reason: 'flipped_bit: A file with a flipped bit is restored as a hit.'
    when: [damage]
  - signature: hit.lost.host.selective
    reason: 'uncounted_head: A new leaf''s head needs three uses to reach the host instead of two.'
    when: [{key: hicache_write_policy, without: write_through, value: write_through_selective}]
