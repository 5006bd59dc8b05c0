"""A tiny Ultron learns Sudoku from generated puzzles. Given more loops than in training, it solves real ones."""

data = "task:sudoku"
difficulty = "54..57"  # blanks
train_on = "cells"

arch = "ultron"
dim = 72
n_heads = 3
intermediate_dim = 144
prelude_layers = 0
recurrent_layers = 1
coda_layers = 0
lora_rank = 0  # every loop is the same, so there can be any number of them
act_threshold = 0
tie_embeddings = False
qk_norm = False

# The model is given the geometry of the rules: each head sees one kind of unit, and no cell is told where it is.
causal = False
grid = "9x9"
attend_to = "row,column,box"
rope_theta = 0
seq_len = 81

# A loop without gradient costs a third as much, and takes the board to the later stages, where the hard steps are.
depth_sampling = "fixed"
n_loops = 20
backprop_loops = 6
loop_loss = "every"

batch_size = 16
micro_batch = 16
max_steps = 1000
optimizer = "muon"
lr = 5e-3
muon_lr = 0.02
min_lr = 0.0
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0
dtype = "float32"

log_interval = 100
eval_interval = 250
eval_tokens = 10_000
