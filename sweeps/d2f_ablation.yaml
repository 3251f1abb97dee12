# The 12 points of Table 3 of the D2F paper (arXiv 2508.09192), whose tau_act, tau_conf and tau_add are
# semi_complete_threshold, accept_threshold and add_block_threshold. Add `--set timing=true` for tokens per second.
base: ../configs/dream_base_gsm8k.yml
grid:
  semi_complete_threshold, accept_threshold: [[0.95, 0.95], [0.9, 0.9], [0.85, 0.85]]
  add_block_threshold: [0.1, 0.5, 0.7]
include:
  - {semi_complete_threshold: 0.95, accept_threshold: 0.95, add_block_threshold: 0.95}
  - {semi_complete_threshold: 0.9, accept_threshold: 0.9, add_block_threshold: 0.9}
  - {semi_complete_threshold: 0.85, accept_threshold: 0.85, add_block_threshold: 0.85}
