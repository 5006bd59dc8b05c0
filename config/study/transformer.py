"""The study's control: the same three blocks, each run once. Wider MLPs stand in for Ultron's B and per-loop LoRA."""

arch = "transformer"
n_layers = 3
intermediate_dim = 400
