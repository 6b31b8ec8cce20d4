"""Reads one MoE layer out of a checkpoint."""
