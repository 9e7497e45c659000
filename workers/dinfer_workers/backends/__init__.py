"""The built-in backends. Like any other, they are found through the `dinfer.backends` entry point."""
