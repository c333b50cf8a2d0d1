"""Starts a command on TPU VMs, GKE or Slurm."""
