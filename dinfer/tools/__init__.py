"""What the commands for running, load-testing and drawing do."""
