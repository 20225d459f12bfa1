"""All that knows TF-Agents' replay buffers and drivers."""
