"""What a version is run on before it takes requests."""
