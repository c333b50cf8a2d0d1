"""This package holds shards, batches, augmentation and the generator of synthetic prints."""
