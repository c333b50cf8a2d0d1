"""Holds the training presets, one in each module. The folder is installed as fpvit.configs."""
