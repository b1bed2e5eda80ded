"""What is settled before any model is built: where the inputs lie, the prepared data, and what may have changed."""
