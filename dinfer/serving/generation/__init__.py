"""Text generation: streams of tokens from a decoder, and the protocols that ask for them."""
