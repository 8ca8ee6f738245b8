"""The one-shot all-reduce between GPUs, which distributed/custom_all_reduce.py sets up and proves."""
