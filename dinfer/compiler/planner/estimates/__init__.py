"""What layers and plans cost, and what this machine has."""
