"""From users' files to micro-batches: read, recognise, render, prepare, order, balance, pack."""
