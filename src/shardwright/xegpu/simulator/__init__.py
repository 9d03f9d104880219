"""Run a kernel of any level in NumPy, and report races, stray accesses and barriers that not all reach.

`workgroup` schedules the threads. Each `thread` runs alone until it needs others: for an op `across_lanes`, a barrier,
or an access, whose `addresses` then go to `memory` together with those of the other lanes.
"""
