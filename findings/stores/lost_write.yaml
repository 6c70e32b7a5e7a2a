# visible.lost-write: the folder is gone, and the dump reports success.
format: 1
steps:
  - dump: {blocks: [a], disk: is gone}
  - load: {blocks: [a]}
