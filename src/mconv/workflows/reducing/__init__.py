"""Cuts a failing model down to the smallest part that still shows the difference."""
