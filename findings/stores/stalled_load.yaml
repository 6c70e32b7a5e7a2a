# serialisation.stalled: the first load is held as it opens its file.
format: 1
steps:
  - hold: {held: load, at: file, other: load}
