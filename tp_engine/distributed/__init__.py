"""Communication between ranks: a control plane over MPI, and the forward's collectives over NCCL or MPI."""
