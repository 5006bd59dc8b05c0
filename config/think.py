"""A tiny Ultron learns running products of up to 12 permutations. Given more loops, it then solves far longer ones."""

data = "task:s3"
difficulty = "2..12"

arch = "ultron"
dim = 64
n_heads = 4
intermediate_dim = 128
prelude_layers = 0
recurrent_layers = 1
coda_layers = 0
lora_rank = 0  # every loop is the same, so there can be any number of them
act_threshold = 0
tie_embeddings = False
qk_norm = False

# A position sees itself and the one before, and is not told where it is. So a long problem looks like a short one.
sliding_window = 2
rope_theta = 0

depth_sampling = "difficulty"  # a product of n elements gets n to n + 2 loops
n_loops = 14  # in validation
seq_len = 16

batch_size = 32
micro_batch = 32
max_steps = 1400
optimizer = "muon"
lr = 3e-3
muon_lr = 0.01
min_lr = 0.0
schedule = "linear"
warmup_steps = 0.02
weight_decay = 0.0
dtype = "float32"

log_interval = 100
eval_interval = 200
