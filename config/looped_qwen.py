"""Qwen3-0.6B run twice, training only the gates between the passes and the norms. After Qwen3-0.6B-Looped."""

init_from = "Qwen/Qwen3-0.6B"
data = "Salesforce/wikitext:wikitext-2-raw-v1"

arch = "looped_qwen"
trainable = "gates,norms"
seq_len = 1024

batch_size = 10  # full sequences, about the 10,000 real tokens of the recipe's 80 padded lines
micro_batch = "auto"
gradient_checkpointing = "auto"
epochs = 3
lr = 1e-4
schedule = "linear"
warmup_steps = 0.1
weight_decay = 0.01

eval_interval = 100
save_interval = 100
