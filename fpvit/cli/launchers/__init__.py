"""This package starts commands on TPU VMs, GKE and Slurm."""
