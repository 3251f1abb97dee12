"""Rules of your own go in a file like this one. A sweep names them as `accept_rule: own_rules.py:leftmost`."""

import numpy as np

import raybench


def leftmost(block: raybench.Block, tau: float, slope: float = 0.01) -> np.ndarray:
    """Asks more of a mask the further it is from the first one."""
    return block.confidence > tau + slope * (block.position - block.position[0])
