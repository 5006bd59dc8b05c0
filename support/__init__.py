"""The machinery under the models and the scripts, one job per file. docs/development.md says what imports what."""
