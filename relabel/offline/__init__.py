"""Batches straight from files and `Episodes`, with no buffer to fill."""
