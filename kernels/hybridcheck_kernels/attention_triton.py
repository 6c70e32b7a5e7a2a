from hybridcheck_kernels.attention import latent_attention, paged_attention

__all__ = ["latent_attention", "paged_attention"]
