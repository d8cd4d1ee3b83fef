"""What the algorithms share. Maths only: no Ray, flags or files."""
