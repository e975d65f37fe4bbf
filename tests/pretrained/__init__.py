"""Real checkpoints, beside transformers and timm. They download, so they run only when named."""
