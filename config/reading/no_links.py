"""The same loop, but with full attention, and an embedding for each name."""

links = False
