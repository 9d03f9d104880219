"""Rewrites of the program for one device that trade time for memory: recomputation, and loops over blocks."""
