"""Choose an option for every op: by a search over costs, or by propagation."""
