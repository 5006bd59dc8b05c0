"""Optional: pretrained models in, and adapters and exports out, in Hugging Face's formats."""
