# identity.layout: the same bytes, read in another order.
format: 1
steps:
  - dump: {blocks: [a]}
  - restart: {layout: page_first_direct}
  - load: {blocks: [a]}
