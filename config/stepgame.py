"""A looped reader on StepGame, in under 20 minutes of one core. Give it the folder of the training files as --data."""

train_on = "label"
tokenizer = "words"
names = r"(?!(?:The|If|Object|What)$)[A-Z]\w*"  # any capitalised word, but those with which its sentences begin
augment = "transitive"  # left, and left again, is left
neutral_answer = "overlap"
val_fraction = 0.01
test_fraction = 0.0

arch = "recipes/reader.py"
dim = 48
n_heads = 4
intermediate_dim = 96
rope_theta = 30
tie_embeddings = False
name_share = 0.16
depth_slack = 3
test_loops = 20

batch_size = 32
micro_batch = 32
max_steps = 5500
optimizer = "muon"
lr = 3e-3
muon_lr = 0.015
min_lr = 0.0
schedule = "wsd"
warmup_steps = 30
weight_decay = 0.1
dtype = "float32"

log_interval = 0.05
eval_interval = 0.25
keep_last = 1
