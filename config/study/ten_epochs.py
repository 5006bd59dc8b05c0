"""100,000 bytes that are seen about ten times, so that data is what the models lack. For sweep.py, after shared.py."""

arms = [f"config/study/{arm}.py" for arm in ("transformer", "inject", "ultron", "inject_late")]
over = "lr+muon_lr=0.005,0.01,0.02 weight_decay=0.25,0.5,1 seed=0"
more_seeds = [1, 2]
out_dir = "runs/study/ten_epochs"

max_tokens = 100_000
val_fraction = 0.3
