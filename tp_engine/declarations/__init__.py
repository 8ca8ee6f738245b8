"""A model as plain data: its architecture, its weights and buffers, and how they are sharded."""
