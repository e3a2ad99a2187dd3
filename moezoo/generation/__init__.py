"""The loaded model: `from_pretrained`, transformers' `generate`, sampling, drafting and chat."""
