"""Seeded random models, converted on every route and judged in the real runtimes. See docs/random-graphs.md."""
