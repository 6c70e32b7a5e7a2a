# damage.changed-byte: nothing checks the file.
format: 1
steps:
  - dump: {blocks: [a]}
  - damage: {block: a, how: flip, at: 0}
  - load: {blocks: [a]}
