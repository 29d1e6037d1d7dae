"""The one bridge from graphs to the checker. It turns what a graph shows into plain data."""
