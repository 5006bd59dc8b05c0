"""A small TRM learns Sudoku from generated puzzles, in about ten minutes on two cores.

docs/puzzles.md says where it departs from the paper, and gives the command for the paper's size.
"""

data = "task:sudoku"
difficulty = "45..55"  # blanks
train_on = "cells"

arch = "recipes/trm.py"
dim = 72
n_heads = 3
intermediate_dim = 144
n_layers = 1
latent_steps = 2
tie_embeddings = False
qk_norm = False

# As in config/sudoku.py, each head sees one kind of unit. The paper's model has to learn that
grid = "9x9"
attend_to = "row,column,box"
rope_theta = 0
seq_len = 81

# Deep supervision: up to 8 updates of 2 loops on each puzzle
n_loops = 2
backprop_loops = 1
carry_loops = 16
test_loops = 64
ema = 0.99
best_by = "exact_match"

batch_size = 16
micro_batch = 16
max_steps = 8000
optimizer = "muon"
lr = 2e-3
muon_lr = 0.005
min_lr = 0.0
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0
dtype = "float32"

log_interval = 200
eval_interval = 2000
eval_tokens = 10_000
