"""Sudoku from a file of hard puzzles, such as ones with 17 clues: --data=FILE, with the columns question and answer."""

train_on = "cells"
augment = "sudoku"
reveal = 0.15  # some easier boards, to learn the rules from
val_fraction = 0.05
test_fraction = 0

arch = "ultron"
dim = 96
n_heads = 6
intermediate_dim = 160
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
n_loops = 28
backprop_loops = 7
loop_loss = "every"

batch_size = 16
micro_batch = 16
max_steps = 4800
optimizer = "muon"
lr = 4e-3
muon_lr = 0.015
min_lr = 0.0
schedule = "wsd"
warmup_steps = 0.01
cooldown = 0.6
weight_decay = 0.02
dtype = "float32"

log_interval = 100
eval_interval = 500
eval_tokens = 10_000
