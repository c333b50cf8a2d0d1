"""Front end 1, which finds ridges and minutiae with fixed filters.

This folder is frozen. Stored shards and models depend on its results, so a change to any of them
belongs in a new version. Of the rest of fpvit it calls only the rescaling and the minutiae map.
"""
