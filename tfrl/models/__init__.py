"""Keras layers: the cores, and the encoders and normalisers that feed them."""
