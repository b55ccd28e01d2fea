"""Makes `fit` train all ranks as one."""
