"""The binaries, which parse flags and call the library."""
