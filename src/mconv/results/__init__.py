"""What the functions of the package return. `dataclasses.asdict` of each is the JSON of its command."""
