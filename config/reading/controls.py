"""The reader against its controls, at equal FLOPs. For sweep.py, after config/stepgame.py."""

arms = [f"config/reading/{arm}.py" for arm in ("looped", "untied", "no_links", "transformer")]
over = "muon_lr=0.005,0.012,0.03 seed=0"
more_seeds = [1, 2]
out_dir = "runs/reading"

max_flops = 2e12
