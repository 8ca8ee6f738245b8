"""What each back end's kernels share: launching, workspaces, caches and tile sizes."""
