"""OpenCL C from a lane's program, and running it."""
