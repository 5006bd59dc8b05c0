"""A second control: the looped arms' depth and cost a token, with no weights shared."""

arch = "transformer"
n_layers = 4
