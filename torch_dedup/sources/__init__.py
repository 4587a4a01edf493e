"""Records from lists, datasets and files, split among lanes."""
