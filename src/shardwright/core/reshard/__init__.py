"""Find the cheapest collectives between two shardings. Each dialect writes them in its own way."""
