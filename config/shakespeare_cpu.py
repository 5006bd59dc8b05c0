"""The speed run: character-level Tiny Shakespeare to the validation loss of nanoGPT's CPU recipe, 1.88."""

data = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
tokenizer = "char"
val_fraction = 0.1

arch = "transformer"
dim = 96
n_heads = 3
n_kv_heads = 1
n_layers = 2
tie_embeddings = False
seq_len = 64

batch_size = 16
micro_batch = 16
max_steps = 240
optimizer = "muon"
lr = 0.015
muon_lr = 0.015
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0

log_interval = 50
