"""Our side of speed.py's race on the novels: nanoGPT's shape and context, with Muon."""

dim = 256
n_heads = 4
n_layers = 4
seq_len = 256

batch_size = 4
max_steps = 250
optimizer = "muon"
lr = 6e-3
muon_lr = 0.01
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0
eval_tokens = 4096
