"""Building loops: counting their steps, and finding the ones that need not be loops."""
