# options.dump-fails: the aio engine starts with a size that direct I/O cannot write.
format: 1
geometry: {mla: true, latent: 37, rotary: 6}
steps:
  - dump: {blocks: [a]}
