format: 1
title: Stores
introduction: >-
  `hybridcheck store` finds these in UCM's stores and in SGLang's `HiCacheFile`, on a CPU and ext4. UCM's Cache stage
  ran over [a stand-in for CUDA](stores.md#ucms-cache-stage). Replay one with `hybridcheck store ucm --python EXE
  findings/stores/NAME.yaml`, and the options that it needs.
findings:
  - name: stalled_load
    summary: One slow load holds up the loads of all other blocks.
    effect: slower
    needs: "`store_pipeline=Cache|Posix`"
    cause: >-
      `LoadQueue` has one transfer thread, which waits for each shard's read from disk and copies it, in order. Dumps
      have one such thread of their own.
    releases: ["UCM-0.9.0rc3"]
    options: ["store_pipeline=Cache|Posix"]
    signatures:
      - signature: serialisation.stalled
  - name: false_hit
    summary: A failed load makes a block that was never dumped a hit.
    effect: failed request
    needs: "`store_pipeline=Cache|Posix`"
    cause: >-
      A load takes a slot of the Cache stage's buffer before it reads. The slot stays after the failure, and a lookup
      asks only whether one exists.
    releases: ["UCM-0.9.0rc3"]
    options: ["store_pipeline=Cache|Posix"]
    signatures:
      - signature: honest-hit.never-dumped
  - name: lost_write
    summary: A dump reports success although its file was never written.
    effect: lost hit
    needs: "`store_pipeline=Cache|Posix`, a failing disk"
    cause: >-
      `DumpQueue` ends a task once the bytes are in its buffer. Another thread waits for the disk, and only logs a
      failure.
    releases: ["UCM-0.9.0rc3"]
    options: ["store_pipeline=Cache|Posix"]
    signatures:
      - signature: visible.lost-write
  - name: second_tensor
    summary: V is never restored, and the memory after K is overwritten.
    effect: wrong bytes
    needs: "`posix_io_engine=aio`, any model but MLA"
    cause: The engine moves a whole shard at the first tensor's address.
    releases: ["UCM-0.9.0rc3"]
    options: ["posix_io_engine=aio"]
    signatures:
      - signature: round-trip.unfilled
  - name: early_commit
    summary: A block is a hit before all of its shards are written, and they load as zeros.
    effect: wrong bytes
    needs: Blocks of several shards. UCM's SGLang connector uses one
    cause: The last shard renames the file without waiting for the others.
    releases: ["UCM-0.9.0rc3"]
    signatures:
      - signature: whole-block.early-hit
  - name: other_layout
    summary: A page that was written under another layout or dtype loads as other values.
    effect: wrong bytes
    needs: A restart with another layout, dtype or size
    cause: Block ids leave those out, and files have no header.
    releases: ["UCM-0.9.0rc3", "HiCacheFile-1.0.1"]
    public: https://github.com/sgl-project/sglang/issues/33268
    signatures:
      - signature: identity.layout
  - name: changed_byte
    summary: A file with a changed byte loads with success.
    effect: wrong bytes
    needs: A damaged file
    cause: "A design limit: there is no checksum."
    releases: ["UCM-0.9.0rc3", "HiCacheFile-1.0.1"]
    signatures:
      - signature: damage.changed-byte
  - name: short_file
    summary: A file that was cut short stays a hit that nobody dumps again.
    effect: lost hit
    needs: A damaged file
    cause: A lookup tests only that the file exists, and a failed load leaves it.
    releases: ["UCM-0.9.0rc3", "HiCacheFile-1.0.1"]
    signatures:
      - signature: damage.lasting-hit
  - name: unaligned_size
    summary: Every dump fails, with an error that does not name the cause.
    effect: failed request
    needs: "`posix_io_engine=aio` or `io_direct`, a tensor size that direct I/O cannot write"
    cause: "A design limit: the size is accepted at start."
    releases: ["UCM-0.9.0rc3"]
    public: https://github.com/ModelEngine-Group/unified-cache-management/pull/1176
    options: ["posix_io_engine=aio"]
    signatures:
      - signature: options.dump-fails
  - name: silent_short_write
    summary: A short file is committed as a success.
    effect: lost hit
    needs: A disk that fills within the last 4 KiB of a page whose size is no multiple of that
    cause: "`numpy.tofile` ignores an error in its last flush."
    releases: ["HiCacheFile-1.0.1"]
    signatures:
      - signature: visible.lost-write
