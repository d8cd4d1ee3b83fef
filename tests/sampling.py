"""Fragments by a built algorithm's current weights, with no learning between them."""

from tfrl.specs.fragment import join


def sampled(algo, columns, policy=""):
    pieces = (piece for sample in algo.workers.gather(columns) for piece in sample.pieces)
    return join([piece.fragment for piece in pieces if piece.policy == policy])
