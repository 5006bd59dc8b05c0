"""A second control: the looped variants' depth and cost per token, with no weights shared."""

arch = "transformer"
n_layers = 4
