# The shape of the window. Without exact_length, larger windows would get shorter answers.
base: ../configs/llada2_mini_gsm8k.yml
eval:
  exact_length: true
grid:
  block_size, page_size: [[8, 8], [16, 16], [32, 32]]
  buffer_size: [1, 2, 4]
reference: {block_size: 32, buffer_size: 1}
