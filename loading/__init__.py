"""From a name to a model, a tokenizer or data. Only these files choose by kind, and import what that kind needs."""
