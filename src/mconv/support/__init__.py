"""What every part may use: paths, safe writing, text, recognising and repairing files, children and limits."""
