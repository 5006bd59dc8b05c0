"""What the studies on text share. A study is this file and then fresh.py, ten_epochs.py or eight_gpus.py.

Every variant has the same layers, and the looped ones run the middle third twice.
Each ignores the options of the other architectures.
"""

tokenizer = "bytes"

dim = 64
n_heads = 2
n_kv_heads = 1
seq_len = 64

n_layers = 3
loop_layers = "1:2"
prelude_layers = 1
recurrent_layers = 1
coda_layers = 1
n_loops = 2

batch_size = 16
micro_batch = 32
max_flops = 1.3e12
optimizer = "muon"
lr = 0.01
muon_lr = 0.01
schedule = "wsd"
min_lr = 0.0
warmup_steps = 20
weight_decay = 0.0

log_interval = 0.02
eval_interval = 0.1
eval_tokens = 8_192
keep_last = 1
