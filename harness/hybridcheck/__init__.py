"""A correctness and regression harness for the hybrid-attention caches of LLM servers."""
