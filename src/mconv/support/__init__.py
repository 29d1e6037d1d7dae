"""What every part may use: paths, text, locks, child processes and limits."""
