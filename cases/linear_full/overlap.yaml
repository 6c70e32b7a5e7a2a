# An abort, a stop and a flush each meet a step in flight, in a model with three conv arrays and padded batches.
format: 1
family: linear_full
policy: lightllm
config: {linear_att_hash_page_size: 16, linear_att_page_block_num: 4, chunked_prefill_size: 48, device_tokens: 1024,
         overlap_schedule: true, cuda_graph_bs: [4], conv_words: [2, 3, 3]}
requires: [disrupted step in flight, early stop, pause, device hit]
steps:
  - submit: {id: left, prompt: [[A, 150]], max_new_tokens: 4}
  - submit: {id: stopping, prompt: [[B, 20]], max_new_tokens: 9, stop_at: 3}
  - submit: {id: urgent, prompt: [[C, 30]], max_new_tokens: 16, priority: -1}
  - until: {id: left, tokens: 100}
  - abort: left
  - submit: {id: retry, prompt: [[A, 150]], max_new_tokens: 4}
  - until: {id: urgent, tokens: 40}
  - flush: device
  - drain
  - submit: {id: again, prompt: [[C, 30]], max_new_tokens: 2}
