# serialisation.stalled: the first load is held in its copy.
format: 1
steps:
  - hold: {held: load, at: copy, other: load}
