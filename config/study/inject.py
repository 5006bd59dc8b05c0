"""The control's own layers and parameters, with the input added again after each pass."""

arch = "repeated"
between_loops = "inject"
