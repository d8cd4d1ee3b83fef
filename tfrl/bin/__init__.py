"""The binaries: flags in, calls to the library out. Flags are defined only when one runs."""
