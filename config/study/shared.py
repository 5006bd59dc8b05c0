"""What all arms of bench/study.py share. An arm is this file, then ultron.py or transformer.py, then its own flags."""

tokenizer = "bytes"
val_fraction = 0.015

dim = 128
n_heads = 4
n_kv_heads = 2
seq_len = 128

batch_size = 16
micro_batch = 16
max_steps = 480
optimizer = "muon"
lr = 6e-3
muon_lr = 0.012
schedule = "wsd"
warmup_steps = 0.02
weight_decay = 0.0

log_interval = 0.025
eval_interval = 0.125
eval_tokens = 16_384
keep_last = 1
