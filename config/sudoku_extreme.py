"""A model of TRM's size (arXiv 2510.04871), for a GPU and Sudoku-Extreme: --data=train.csv.

This config has had only a dry run. Its settings are guesses from config/sudoku_17.py, and are not TRM's recipe.
"""

train_on = "cells"
augment = "sudoku"
reveal = 0.4
val_fraction = 0.001
test_fraction = 0

arch = "ultron"
dim = 512
n_heads = 8
intermediate_dim = 1536
prelude_layers = 0
recurrent_layers = 2
coda_layers = 0
lora_rank = 0
act_threshold = 0
tie_embeddings = False

causal = False
grid = "9x9"
attend_to = "row,column,box,all"
rope_theta = 0
seq_len = 81

depth_sampling = "fixed"
n_loops = 32
backprop_loops = 8
loop_loss = "every"

batch_size = 256
micro_batch = "auto"
gradient_checkpointing = "auto"
max_steps = 50_000
optimizer = "muon"
lr = 1e-3
muon_lr = 0.005
min_lr = 0.0
schedule = "wsd"
warmup_steps = 0.02

log_interval = 100
eval_interval = 2000
eval_tokens = 100_000
