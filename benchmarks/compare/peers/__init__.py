"""The engines that `compare` races, this one included. Each runs in a process of its own."""
