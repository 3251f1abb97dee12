"""The portable engine: masked LMs and diffusion checkpoints in plain PyTorch."""
