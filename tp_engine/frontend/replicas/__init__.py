"""Data-parallel replicas: each one's life cycle and open requests, and the routing of requests among them."""
