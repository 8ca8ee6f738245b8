"""`tp-engine compare`: races against other engines, and the hardware's limits."""
