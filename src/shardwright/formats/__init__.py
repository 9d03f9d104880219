"""Read and write programs. Nothing here knows of planning."""
