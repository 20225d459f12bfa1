"""Trains an agent on a goal task, with or without relabeling."""
