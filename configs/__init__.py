"""Training presets, one module each. Installed as fpvit.configs."""
