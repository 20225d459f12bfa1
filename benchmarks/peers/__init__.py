"""relabel beside other hindsight buffers: `python -m benchmarks.peers`."""
