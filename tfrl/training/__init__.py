"""Building an algorithm from a config, the Algorithm object, runs and evaluation."""
