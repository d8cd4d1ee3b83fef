"""Execution plans, the Algorithm object, checkpoints, runs and evaluation."""
