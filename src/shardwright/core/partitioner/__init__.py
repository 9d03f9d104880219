"""Write the program that each device runs, from a program and the options chosen for it."""
