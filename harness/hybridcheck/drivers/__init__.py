"""One driver for each engine, with its probes."""
