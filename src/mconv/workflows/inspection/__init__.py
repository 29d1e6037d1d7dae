"""Describes a model without writing anything."""
