"""KungFu's names for TensorFlow."""
