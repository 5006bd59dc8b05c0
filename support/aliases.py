"""Names for the classes of model.py, which this folder lies below, and so can't import."""

from typing import Any

Model = Any  # a LanguageModel
Config = Any  # its ModelConfig
