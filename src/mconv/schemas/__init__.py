"""Tables that describe the formats. They hold data and nothing else."""
