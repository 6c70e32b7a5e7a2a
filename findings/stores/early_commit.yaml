# whole-block.early-hit: only the last shard has come.
format: 1
geometry: {shards: 2}
steps:
  - dump: {blocks: [a], shards: [1]}
