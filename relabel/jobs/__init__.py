"""Whole jobs from file to file, and what the binaries share."""
