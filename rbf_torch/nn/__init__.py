"""The layer, the network and their relatives."""
