"""Ultron with a dense core, after the Ultron pretraining recipe.

10,000 updates are 655M tokens. The recipe's own script counted micro-batches as steps, and so stopped at 82M.
"""

import os

data = "HuggingFaceFW/fineweb-edu:sample-10BT"
tokenizer = "gpt2"
max_tokens = 700_000_000
min_chars = 50

arch = "ultron"
dim = 768
n_heads = 12
n_kv_heads = 4
prelude_layers = 2
recurrent_layers = 4
coda_layers = 2
n_loops = 8
depth_sampling = "poisson"
depth_per = "update"  # so that the shapes never change, and no rank waits for a deeper one
lora_rank = 8
act_threshold = 0.99
seq_len = 1024

batch_size = 64
micro_batch = "auto"
gradient_checkpointing = "auto"
max_steps = 10_000
optimizer = "adamw"
lr = 3e-4
schedule = "cosine"
warmup_steps = 0.1
weight_decay = 0.1

log_interval = 10
save_interval = 2000
hub_model_id = os.environ.get("HUB_MODEL_ID") or None
trackio_space = os.environ.get("TRACKIO_SPACE_ID") or None
