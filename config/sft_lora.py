"""LoRA on DialoGPT, after Humigence. Give --data: JSONL of text, or of instruction / input / output rows."""

init_from = "microsoft/DialoGPT-small"
val_fraction = 0.1
test_fraction = 0.1
seq_len = 1024

lora_r = 16
lora_alpha = 32
lora_dropout = 0.05

batch_size = 8
epochs = 1
lr = 2e-4
schedule = "linear"
seed = 42

eval_interval = 100
save_interval = 100
