"""The speed run: character-level Tiny Shakespeare to the validation loss of nanoGPT's CPU recipe, 1.88."""

data = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

arch = "transformer"
dim = 128
n_heads = 4
n_layers = 2
seq_len = 64

batch_size = 16
micro_batch = 16
max_steps = 300
optimizer = "muon"
lr = 1e-2
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0

log_interval = 50
