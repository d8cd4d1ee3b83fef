"""`python -m tfrl` is the `tfrl` script."""

from tfrl.bin.main import main

main()
