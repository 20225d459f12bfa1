"""TF-Agents' live replay buffers and drivers."""
