"""Relabeling on Apache Beam."""
