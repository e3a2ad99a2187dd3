"""`convert --size` and `--calibration`: each matrix's format and rounding, chosen by running the model on a text."""
