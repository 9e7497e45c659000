"""The options of `dinfer.load`, `dinfer.serve`, dinfer.yaml and the commands, each declared once.

Every command imports this, so it imports nothing that is slow.
"""
