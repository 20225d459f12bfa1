"""Dataset folders, with metadata that describes their episodes."""
