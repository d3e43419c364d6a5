"""The score terms of models, and the kernel plans by which a task sums them."""
