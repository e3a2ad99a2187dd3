"""What transformers expects: `from_pretrained`, the model shell, `generate`, and the experts plug-in."""
