# honest-hit.never-dumped: the load fails, and its slot stays.
format: 1
steps:
  - load: {blocks: [a]}
