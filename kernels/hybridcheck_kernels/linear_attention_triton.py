from hybridcheck_kernels.linear_attention import causal_conv, gated_delta

__all__ = ["causal_conv", "gated_delta"]
