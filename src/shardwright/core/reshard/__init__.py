"""Move data between devices: from one sharding to another, and from the intervals held to those needed."""
