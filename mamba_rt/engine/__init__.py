"""What lies between the public `Model` and the programs that run a network."""
