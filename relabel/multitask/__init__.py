"""Batches for many tasks, and for two-level hierarchies."""
