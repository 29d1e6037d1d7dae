"""`--precision int8`."""
