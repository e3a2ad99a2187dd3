"""For tests that compare one way of generating with another."""

import tiny
import torch
from helpers import assert_close

NEW = 12


def run(model, ids, mask=None, seed=0, **options):
    torch.manual_seed(seed)
    options = dict(max_new_tokens=NEW, return_dict_in_generate=True, output_logits=True) | options
    return model.generate(ids, attention_mask=torch.ones_like(ids) if mask is None else mask, **options)


def assert_same(ours, theirs):
    """Tokens alone would hide errors of almost 1 in the logits."""
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits)


def with_draft(own_checkpoint, family, like=3, **overrides):
    """The draft layer has the tensors of layer `like`, with other values."""
    if family != "glm5_next" and not overrides:
        return own_checkpoint(family, mtp=True)
    folder = own_checkpoint(family, **overrides)
    layers = "model.language_model.layers" if family == "glm5_next" else "model.layers"
    tensors, last, new = tiny.read(folder), f"{layers}.{like}.", f"{layers}.4."
    shapes = {
        name.removeprefix(last): t.shape for name, t in tensors.items() if name.startswith(last) and ".hc_" not in name
    }
    shapes |= {f"{name}.weight": (64,) for name in ("enorm", "hnorm", "shared_head.norm")} | {
        "eh_proj.weight": (64, 128)
    }
    return tiny.store(
        folder, tensors | {new + name: tiny.draw(new + name, shape, 0).float() for name, shape in shapes.items()}
    )
