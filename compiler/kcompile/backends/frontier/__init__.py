"""The frontier method: compiling along one order, all of a layer's states at once."""
