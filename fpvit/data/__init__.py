"""Records, shards, splits, batches and augmentation."""
