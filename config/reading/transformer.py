"""A plain causal transformer, which answers at the last token."""

arch = "transformer"
n_layers = 6
rope_theta = 10_000
test_loops = 0
