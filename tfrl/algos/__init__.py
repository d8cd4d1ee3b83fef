"""One file for each algorithm: its loss and its learner. Maths only: no Ray, flags or files."""
