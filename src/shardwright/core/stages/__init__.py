"""Pipelines: a mesh axis splits the trips of a scan over layers, and microbatches go from stage to stage."""
