format: 1
known:
  - signature: token.reference
    reason: It follows from the wrong state.
    case: every_key
