# round-trip.unfilled: K and V lie apart, as in any pool but MLA's.
format: 1
geometry: {mla: false, latent: 256}
steps:
  - dump: {blocks: [a]}
  - load: {blocks: [a]}
