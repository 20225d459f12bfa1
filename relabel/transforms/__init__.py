"""Maps from episodes to episodes."""
