"""Text that is seen once, by models so small that parameters are what they lack. For sweep.py, after shared.py."""

arms = [f"config/study/{arm}.py" for arm in ("transformer", "inject", "ultron", "inject_late", "deeper")]
over = "lr+muon_lr=0.01,0.02,0.04 seed=0"
more_seeds = [1, 2]
out_dir = "runs/study/fresh"

val_fraction = 0.005
dim = 32
n_heads = 1
intermediate_dim = 96
batch_size = 32
max_flops = 1e12
