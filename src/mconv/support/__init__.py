"""What every part may use: paths, atomic writes, text, repairing files, child processes and limits."""
