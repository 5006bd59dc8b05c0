"""SGD for the block, and a higher rate for the embeddings."""

import torch

from .shared_block import SharedBlock


class TwoOptimizers(SharedBlock):
    def configure_optimizers(self, settings):
        sgd = torch.optim.SGD(self.block.parameters(), lr=0.1, momentum=0.9)
        return [sgd, {"params": self.embed_tokens.parameters(), "lr": 10 * settings.lr}]
