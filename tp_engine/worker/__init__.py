"""The worker side of a step on one rank: the model runner, its inputs, CUDA graphs and the sampler."""
