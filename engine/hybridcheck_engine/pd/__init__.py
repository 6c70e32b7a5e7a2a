"""Prefill/decode disaggregation: one worker computes the prompt and hands its state to another."""
