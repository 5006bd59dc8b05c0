"""A run's folder, checkpoints and log, and resuming it; and when they are asked for, the mirror, sweeps and plots."""
