"""Hugging Face's formats, and the models that we only load. Imports neither support/data/ nor support/runs/."""
