"""A run: what it is to do, its folder, log and checkpoints, and opening what it left."""
