"""A looped network of 7k parameters learns to search, and solves hard Sudoku. It takes under ten minutes.

As it stands it learns from generated puzzles. For Sudoku-Extreme, give --data a sample of it: see docs/puzzles.md.
"""

data = "task:sudoku"
difficulty = "55..57"  # blanks
train_on = "cells"
augment = "sudoku"  # the model has these symmetries already, but a varied board draws other guesses
reveal = 1.0
val_fraction = 0.02
test_fraction = 0

arch = "recipes/sudoku_search.py"
dim = 16
intermediate_dim = 32
n_heads = 1  # it has no attention
grid = "9x9"
seq_len = 81

# A board stays for up to 30 updates, and makes a move after each
n_loops = 4
loop_loss = "every"
carry_loops = 120
test_loops = 8192
ema = 0.99
best_by = "exact_match"

batch_size = 8
max_steps = 6000
optimizer = "muon"
lr = 0.012
muon_lr = 0.004
min_lr = 0.0
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0
dtype = "float32"

log_interval = 250
eval_interval = 100_000  # only at the end: a model that can't solve a board yet spends all of test_loops on it
