# damage.lasting-hit: the load fails, and the file stays.
format: 1
steps:
  - dump: {blocks: [a]}
  - damage: {block: a, how: truncate, at: 100}
  - load: {blocks: [a]}
