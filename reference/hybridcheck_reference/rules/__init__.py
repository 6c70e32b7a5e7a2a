"""Each upstream's cache policy on plain dicts. They hold no data and no slots: only which prefixes are where.

The rules are told what the scheduler decided (who runs, who is paused, when a transfer ends) and answer with what the
cache must then decide. docs/policy.md states them in prose.
"""
