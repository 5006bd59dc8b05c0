"""A tiny Ultron learns to add from a file of rows, with the loss on the answers. docs/fine-tuning.md makes the file."""

data = "additions.jsonl"
train_on = "assistant"
chat_template = "raw"
tokenizer = "bytes"
val_fraction = 0.05
test_fraction = 0.05

arch = "ultron"
dim = 64
n_heads = 4
intermediate_dim = 128
prelude_layers = 1
recurrent_layers = 1
coda_layers = 0
n_loops = 2
act_threshold = 0
tie_embeddings = False
seq_len = 16

batch_size = 64
micro_batch = 64
packing = False  # these examples are almost equally long, and padding lets all depths share a micro-batch
max_steps = 900
optimizer = "muon"
lr = 3e-3
muon_lr = 0.015
min_lr = 0.0
schedule = "linear"
warmup_steps = 0.02
weight_decay = 0.0
dtype = "float32"

log_interval = 100
eval_interval = 250
