"""The flags, and what their text means."""
