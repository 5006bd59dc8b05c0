"""Scores and continues exports as someone would who has transformers and no looplab. Prints one JSON object.

python without_looplab.py TOKENS FOLDER:DEPTH,DEPTH...
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

tokens, found = torch.tensor(json.loads(sys.argv[1])), {}
greedy = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
for folder, depths in (word.split(":") for word in sys.argv[2:]):
    first, *others = map(int, depths.split(","))
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, n_loops=first)
    for choice in [{}, *({"n_loops": depth} for depth in others)]:
        mask = torch.ones_like(tokens)
        padded = torch.cat([mask[:1], mask[1:].index_fill(1, torch.arange(3), 0)])  # its second row starts 3 later
        beams = [
            model.generate(tokens, attention_mask=each, num_beams=2, use_cache=cached, **greedy, **choice).tolist()
            for each in (mask, padded)
            for cached in (True, False)
            if not found
        ]
        found[f"{folder}:{choice.get('n_loops', first)}"] = {
            "loss": model(tokens, labels=tokens, **choice).loss.item(),
            "greedy": model.generate(tokens, attention_mask=mask, **greedy, **choice)[:, -6:].tolist(),
            "padded": model.generate(tokens, attention_mask=padded, **greedy, **choice)[:, -6:].tolist(),
            "beams": beams,
        }
assert not {"looplab", "model", "support"} & set(sys.modules)
print(json.dumps(found))
