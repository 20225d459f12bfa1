"""What TF-Agents itself writes: TFRecords and checkpoints of buffers."""
