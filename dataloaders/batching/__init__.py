"""Orders, splits and packs batches."""
