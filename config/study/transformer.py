"""The control: each layer is run once."""

arch = "transformer"
