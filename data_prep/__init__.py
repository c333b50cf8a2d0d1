"""Lists the images of data sets and writes them as TFDS shards.

This package is installed as fpvit.data_prep.
"""
