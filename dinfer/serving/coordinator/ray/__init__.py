"""All that knows of Ray, which places, starts and ends the processes."""
