"""The path from a source to deduplicated, resumable batches. docs/architecture.md has the map."""
