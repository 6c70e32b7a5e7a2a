"""The targets. Only these modules import an engine, and only when it is asked for."""
