"""Plumbing that a researcher need not read. One job a file; nothing here imports a script."""
