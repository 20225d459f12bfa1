"""Layouts, rewards and strategies."""
