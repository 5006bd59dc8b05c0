"""The reader as it is."""

links = True
