"""One rank of test_placement.py's runs: `rank_worker.py JOBS OUT`, or `rank_worker.py FOLDER die|stall`."""

import json
import os
import sys
import time

import torch
from helpers import in_pieces, load, prompt

torch.set_grad_enabled(False)
rank = int(os.environ["RANK"])

if sys.argv[2] in ("die", "stall"):
    model = load(sys.argv[1], expert_parallel=True)
    model(prompt())
    if rank == 1:
        time.sleep(4 if sys.argv[2] == "stall" else 0)
        os._exit(3)
    model(prompt())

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
