"""How each kind of processor runs the network."""
