"""What a back end can do, and what a machine's time costs."""
