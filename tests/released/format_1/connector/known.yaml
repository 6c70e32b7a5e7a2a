format: 1
include: [../known.yaml]
known:
  - signature: state.stored-after-reuse
    reason: The runner writes into a block before it waits for that block's store.
    when: [host]
    fixed_in: 0.36.0
