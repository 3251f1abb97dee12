# The fastest thresholds within 1 point of careful decoding. They change on a live engine, so the model loads once.
base: ../configs/dream_base_gsm8k.yml
eval:
  exact_length: true
reference: {accept_threshold: 0.99, add_block_threshold: 1.0, semi_complete_threshold: 1.0}
search:
  within: 1
  space:
    accept_threshold: {quniform: [0.6, 0.99, 0.01]}
    add_block_threshold: {quniform: [0.1, 0.9, 0.1]}
    semi_complete_threshold: {quniform: [0.5, 1.0, 0.05]}
  budget: {trials: 96}
