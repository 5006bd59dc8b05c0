"""A looped reader learns to follow chains of up to 5 sentences. Given more loops, it then follows far longer ones."""

data = "task:prosqa"
difficulty = "1..5"
train_on = "label"
tokenizer = "words"
names = r"(?!(?i:every|is|an?|or|not?|all|some|are|and)$)\w+"  # people and kinds: any word but those of logic

arch = "recipes/reader.py"
dim = 48
n_heads = 4
intermediate_dim = 96
rope_theta = 30
tie_embeddings = False
prelude_layers = 1
name_share = 0.35
depth_slack = 6  # so that it learns to keep an answer that it has found
min_loops = 8  # with too few loops for its chain, a problem teaches it to guess
test_loops = 12

batch_size = 16
micro_batch = 16
max_steps = 450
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
