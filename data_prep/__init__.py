"""Data set layouts, and the writer of TFDS shards. Installed as fpvit.data_prep."""
