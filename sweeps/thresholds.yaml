# The three thresholds and the buffer: 135 cases, of which 87 are distinct, on one model load.
base: ../configs/dream_base_gsm8k.yml
eval:
  exact_length: true
grid:
  add_block_threshold: {start: 0.1, stop: 0.9, step: 0.2}
  semi_complete_threshold: [0.85, 0.9, 0.95]
  accept_threshold: [0.85, 0.9, 0.95]
  buffer_size: [1, 2, 4]
reference: {accept_threshold: 0.95, buffer_size: 1}
