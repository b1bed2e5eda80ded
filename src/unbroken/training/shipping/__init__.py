"""What becomes of a trained model: its export and card, the Hub, the adapter library, scores and samples."""
