"""What Python shares with the native plugins for TensorFlow and XLA."""
