"""Data-parallel replicas: the life of each, its open requests, and the routing among them."""
