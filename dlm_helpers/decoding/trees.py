"""A tree of drafts: growing the likeliest one, and walking down it as the model draws its own tokens."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Path = tuple[int, ...]  # the tokens from the text's end to a node
Forecast = Callable[[Path], Mapping[int, float]]  # the likeliest tokens after a path, and their chances
ROOT = -1


def independent(marginals: Sequence[Mapping[int, float]]) -> Forecast:
    """Return a forecast as one diffusion pass gives it: a position's probabilities are the same on every path."""
    return lambda path: marginals[len(path)] if len(path) < len(marginals) else {}


NO_FORECAST = independent([])


class Tree(NamedTuple):
    """Holds a tree's nodes in the order of a pass. The trunk comes first, so its cache slots are its positions."""

    tokens: list[int]
    parents: list[int]

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Tree":
        """Build a tree from paths in falling order of probability. The trunk always takes the likeliest child."""
        trunk: list[Path] = [()]
        for path in paths:
            if path[:-1] == trunk[-1]:
                trunk.append(path)
        nodes = {path: index for index, path in enumerate(dict.fromkeys([*trunk, *paths]), ROOT)}
        ordered = list(nodes)[1:]
        return cls([path[-1] for path in ordered], [nodes[path[:-1]] for path in ordered])

    @property
    def trunk(self) -> list[int]:
        off_trunk = (node for node, parent in enumerate(self.parents) if parent != node - 1)
        return self.tokens[: next(off_trunk, len(self.tokens))]


def grow(children: Forecast, size: int, floor: float = 0.0) -> dict[Path, float]:
    """Return up to `size` of the likeliest paths, each with its probability, which is above `floor`.

    `children` gives the chance of each token after a path. No path is likelier than its parent, so they make a tree.
    """
    chances: dict[Path, float] = {}
    frontier: list[tuple[float, Path]] = [(-1.0, ())]
    while frontier and len(chances) <= size:
        negated, path = heapq.heappop(frontier)
        chances[path] = -negated
        for token, chance in children(path).items():
            if chances[path] * chance > floor:
                heapq.heappush(frontier, (-chances[path] * chance, (*path, token)))
    del chances[()]
    return chances


def walk(tree: Tree, choose: Callable[[int, list[int]], int]) -> tuple[list[int], list[int]]:
    """Follow the model's own choices until one is not in the tree. Return them, and the nodes that they passed.

    `choose(node, tokens so far)` never sees the tree, so the tokens have the AR mode's distribution.
    """
    child = {(parent, token): node for node, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True))}
    tokens: list[int] = []
    nodes = [ROOT]
    while True:
        tokens.append(choose(nodes[-1], tokens))
        if (nodes[-1], tokens[-1]) not in child:
            return tokens, nodes[1:]
        nodes.append(child[nodes[-1], tokens[-1]])
