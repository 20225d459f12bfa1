"""The data type, nests and fragments."""
