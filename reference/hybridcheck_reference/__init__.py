"""The specification as code: cache-free models, and each cache's rules on plain dicts."""
