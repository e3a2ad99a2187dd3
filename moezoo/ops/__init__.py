"""One file for each op: its PyTorch definition, with its native form beside it."""
