"""Other libraries' names and files. Only `tfrl.bin` imports this."""
