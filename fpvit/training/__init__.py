"""The training step, its loop, checkpoints and logs."""
