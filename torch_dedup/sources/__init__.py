"""Records from lists, datasets and files, split among ranks and workers."""
