"""Changes to the graph that serve every target. pass_lists.py says which run, and in what order."""
