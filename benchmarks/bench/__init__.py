"""`tp-engine bench`: datasets, the load generator and its report."""
