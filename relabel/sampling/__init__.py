"""Windows of frames for agents to learn from, in NumPy."""
