"""The command line. It only parses and prints, and imports what a command needs when that runs."""
