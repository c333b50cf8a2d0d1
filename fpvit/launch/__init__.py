"""Starts an fpvit command on TPU VMs, on GKE or on Slurm, after checking it on this machine."""
