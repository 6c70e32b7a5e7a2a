# visible.lost-write: the disk fills, and the dump reports success.
format: 1
geometry: {rotary: 6}
steps:
  - dump: {blocks: [a], disk: is full}
  - load: {blocks: [a]}
