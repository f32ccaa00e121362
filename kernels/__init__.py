"""Device kernels, installed as l2sim_kernels."""
