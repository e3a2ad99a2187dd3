"""One rank of a run in test_ranks.py: rank_worker.py JOBS OUT"""

import json
import os
import sys
from pathlib import Path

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
    mappings = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]
    spans = [range(*(int(end, 16) for end in mapping.split("-"))) for mapping in mappings]
    state = model.state_dict()
    results.append(
        dict(
            logits=in_pieces(model, prompt(2, 20), [19, 1]),
            sampled=sampled,
            bytes={name: tensor.nbytes for name, tensor in state.items()},
            mapped=[name.split(".")[-2] for name in state if any(state[name].data_ptr() in span for span in spans)],
            shared=bool(model.ranks.shared),
        )
    )
    long = torch.arange(600_000.0)  # several slots of the shared memory
    assert torch.equal(model.ranks.sum(long), long * model.ranks.size)
torch.save(results, f"{sys.argv[2]}/{rank}.pt")
