"""Storage backends: the conformance suite, and the adapters for real ones.

A store runs in a child process, under an interpreter that may have nothing but the store and NumPy. So `host`, and all
that it imports, need only the standard library. `case`, `strategies`, `suite` and `remote` stay in the parent.
"""
