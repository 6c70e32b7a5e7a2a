"""Renderings of one Report. Nothing else in the harness prints."""
