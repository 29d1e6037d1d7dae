"""The shared rewrite rules. A rule runs only where a pass list names it."""
