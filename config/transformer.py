"""A GQA transformer of 127M parameters, after OpenMind's pretraining recipe. 2.6B tokens."""

data = "HuggingFaceFW/fineweb-edu:sample-10BT"
tokenizer = "gpt2"
max_tokens = 2_700_000_000
min_chars = 50

arch = "transformer"
dim = 768
n_heads = 12
n_kv_heads = 4
n_layers = 14
seq_len = 1024
tie_embeddings = True
rope_theta = 10_000

batch_size = 128
micro_batch = "auto"
gradient_checkpointing = "auto"
max_steps = 20_000
optimizer = "adamw"
lr = 6e-4
schedule = "cosine"
warmup_steps = 0.03
weight_decay = 0.1
seed = 42

log_interval = 10
save_interval = 5000
keep_last = 3
