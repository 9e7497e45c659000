"""What the builders share. No kernel is registered here."""
