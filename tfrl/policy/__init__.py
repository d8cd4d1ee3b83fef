"""Raw observation to action: the one graph that training, evaluation and serving all run."""
