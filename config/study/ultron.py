"""Ultron at a fixed depth and with no halting. Its B and its per-loop LoRA are a few parameters more."""

arch = "ultron"
depth_sampling = "fixed"
act_threshold = 0
