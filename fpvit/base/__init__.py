"""This package holds what all of fpvit needs: files, processes, devices, hosts and C kernels."""
