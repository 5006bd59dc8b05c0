"""inject.py, with one pass for most of the run. The FLOPs that this saves buy more steps."""

arch = "repeated"
between_loops = "inject"
loops_from = 0.6
