"""KungFu's data helpers."""
