"""What the models and the scripts stand on. Nothing here imports a model, or anything else from outside this folder."""
