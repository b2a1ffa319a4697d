"""KungFu's names for TensorFlow 1."""
