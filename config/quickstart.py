"""A small byte-level Ultron on the source of Python's standard library: two or three minutes on two cores."""

data = "stdlib"
tokenizer = "bytes"
val_fraction = 0.01

arch = "ultron"
dim = 128
n_heads = 4
n_kv_heads = 2
prelude_layers = 1
recurrent_layers = 1
coda_layers = 1
n_loops = 3
seq_len = 128

batch_size = 16
micro_batch = 16
max_steps = 700
optimizer = "muon"
lr = 6e-3
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0

log_interval = 50
eval_interval = 100
eval_tokens = 20_000
