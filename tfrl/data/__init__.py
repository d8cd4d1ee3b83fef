"""Replay, episodes, and one reader for each file format."""
