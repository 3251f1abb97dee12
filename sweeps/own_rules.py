"""Rules of your own go in a file like this one. A sweep names them as `accept_rule: own_rules.py:leftmost`."""

import numpy as np

import raybench


def leftmost(block: raybench.Block, tau: float, slope: float = 0.01) -> np.ndarray:
    """Asks more of a mask the further it is from the first one."""
    return block.confidence > tau + slope * (block.position - block.position[0])


def steady(block: raybench.Block, tau: float) -> np.ndarray:
    """Asks only tau of a candidate that the last forward had too, and 0.9 of any other."""
    has_held = np.array([block.memory.get(position) for position in block.position]) == block.token
    block.memory.update(zip(block.position, block.token, strict=True))
    return block.confidence > np.where(has_held, tau, 0.9)


def second_thoughts(block: raybench.Block, tau: float) -> np.ndarray | raybench.Choice:
    """As a block is about to be complete, hides once each token that was accepted below 0.9."""
    accept, filled = block.confidence > tau, block.filled
    if len(accept) > 1 and not accept.all():
        return accept
    doubtful = [position for position in filled.position[filled.confidence < 0.9] if position not in block.memory]
    block.memory.update(dict.fromkeys(doubtful))
    return raybench.Choice(accept, remask=doubtful)
