"""One rank of a run in test_placement.py: rank_worker.py JOBS OUT"""

import json
import os
import sys

import torch
from helpers import in_pieces, load, prompt

torch.set_grad_enabled(False)  # gradients cannot flow between ranks
rank = int(os.environ["RANK"])
results = []
for index, (folder, options) in enumerate(json.loads(sys.argv[1])):
    os.environ["MOEZOO_SHARED_MEMORY"] = str(index % 2)
    model = load(folder, expert_parallel=True, **options)
    torch.manual_seed(rank)
    sampled = model.generate(
        prompt(1, 5), attention_mask=torch.ones(1, 5), do_sample=True, max_new_tokens=5, use_mtp=options.get("mtp")
    )
    held = sum(tensor.nbytes for name, tensor in model.state_dict().items() if ".experts." in name)
    results.append(
        dict(
            logits=in_pieces(model, prompt(2, 20), [19, 1]), sampled=sampled, held=held, shared=bool(model.ranks.shared)
        )
    )
    assert (
        model.ranks.sum(torch.arange(600_000.0)) == torch.arange(600_000.0) * model.ranks.size
    ).all()  # several slots
torch.save(results, f"{sys.argv[2]}/{rank}.pt")
