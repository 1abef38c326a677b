"""Parameter-efficient training."""
