format: 1
geometry: {mla: true, layout: page_first, dtype: float16, layers: 2, page_size: 4, latent: 16, rotary: 8, shards: 2, misalign: 8}
variant: {}
steps:
  - dump: {blocks: [a, b], shards: [1, 0], rewrite: false}
  - lookup: {blocks: [a, c]}
  - load: {blocks: [a]}
  - dump: {blocks: [c], disk: is full}
  - damage: {block: b, how: flip, at: 100}
  - race: {block: d}
  - restart: {layout: page_first_direct, model: other, dtype: bfloat16, tp_rank: 1, layers: 3, variant: {}}
  - hybrid: {pages: 3, pools: [{trailing: 1, has: [0, 2]}]}
  - hold: {held: load, at: copy, other: lookup}
