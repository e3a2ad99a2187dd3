"""What transformers expects: `from_pretrained`, the model class, `generate`, and the experts plug-in."""
