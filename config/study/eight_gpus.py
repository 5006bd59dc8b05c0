"""The same study at 114M parameters, a run to a GPU. For sweep.py, after shared.py. It has had only a dry run.

For text that is seen about ten times, add
    --max_tokens=2e8 --over="lr+muon_lr=0.002,0.004,0.008 weight_decay=0.1,0.3,1 seed=0" --out_dir=runs/study/large_ten
"""

arms = [f"config/study/{arm}.py" for arm in ("transformer", "inject", "ultron", "inject_late")]
over = "lr+muon_lr=0.001,0.002,0.004,0.008 seed=0"
more_seeds = [1, 2]
out_dir = "runs/study/large"
jobs = 8

data = "HuggingFaceFW/fineweb-edu:sample-10BT"
tokenizer = "gpt2"
max_tokens = 2_700_000_000

dim = 768
n_heads = 12
n_kv_heads = 4
seq_len = 1024

n_layers = 12
loop_layers = "4:8"
prelude_layers = 4
recurrent_layers = 4
coda_layers = 4

batch_size = 128
micro_batch = "auto"
gradient_checkpointing = "auto"
max_flops = 2e18
warmup_steps = 200
weight_decay = 0.1
eval_tokens = 1_000_000
