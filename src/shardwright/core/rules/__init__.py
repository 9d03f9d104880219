"""How an op says along which dimensions it can be split, and what follows from that."""
