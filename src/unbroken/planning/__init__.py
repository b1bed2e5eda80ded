"""What `unbroken plan` and `unbroken prepare` say about a run before it starts."""
