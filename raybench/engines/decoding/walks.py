"""The walk that each `decoding_strategy` takes."""

from raybench.config import strategies
from raybench.engines.decoding.block_walk import BlockWalk, D2fWalk
from raybench.engines.decoding.canvas_walk import CanvasWalk

WALKS: dict[str, type[BlockWalk | CanvasWalk]] = {
    "d2f": D2fWalk,
    "multi_bd": BlockWalk,
    **dict.fromkeys(strategies.ON_A_CANVAS, CanvasWalk),
}
