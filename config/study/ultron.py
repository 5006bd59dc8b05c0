"""The study's looped model: three blocks, of which the middle one is run four times on average."""

arch = "ultron"
prelude_layers = 1
recurrent_layers = 1
coda_layers = 1
n_loops = 4
