"""Block diffusion decoding in plain Python, with each distinct block computed once. See docs/decoding.md.

A case is a `Walk` through a `Tree` of blocks. The `Decoder` gathers the blocks that walks wait for into batches, and
an `Executor` puts those through a model. Nothing in this package imports torch.
"""
