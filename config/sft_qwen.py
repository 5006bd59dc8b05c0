"""LoRA on all projections of Qwen2.5-7B-Instruct, after the RunPod script, with its environment variables.

An update is BATCH_SIZE x GRAD_ACCUM examples. That script counted packed sequences, so its updates were larger.
"""

import os


def _env(name, default):
    return os.environ.get(name) or default


init_from = _env("MODEL_NAME", "Qwen/Qwen2.5-7B-Instruct")
data = _env("DATASET_REPO", "")
out_dir = _env("OUTPUT_DIR", "")
hub_model_id = _env("OUTPUT_REPO", None)
seq_len = _env("MAX_SEQ_LEN", 4096)

lora_r = _env("LORA_R", 64)
lora_alpha = _env("LORA_ALPHA", 128)
lora_dropout = _env("LORA_DROPOUT", 0.05)
lora_targets = "auto,gate_proj,up_proj,down_proj"  # auto: the architecture's own, which for DeepSeek are others
use_4bit = _env("USE_4BIT", False)

batch_size = int(_env("BATCH_SIZE", 4)) * int(_env("GRAD_ACCUM", 4))
micro_batch = _env("BATCH_SIZE", "auto")
gradient_checkpointing = "auto"
epochs = _env("NUM_EPOCHS", 3)
lr = _env("LR", 5e-5)
schedule = "cosine"
warmup_steps = 0.03
weight_decay = 0.01

eval_interval = 0.1
save_interval = 0.1
keep_last = 3
