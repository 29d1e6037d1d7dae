"""The commands on a pipeline."""
