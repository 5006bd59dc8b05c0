"""A chat fine-tune that a laptop finishes in minutes. Give --data."""

init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
seq_len = 1024

lora_r = 16
lora_alpha = 32
lora_dropout = 0.0
lora_targets = "all-linear"

batch_size = 8
epochs = 1
lr = 5e-4
schedule = "linear"

eval_interval = 50
save_interval = 50
