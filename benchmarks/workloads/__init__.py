"""What a crew of workers runs. Each function prepares a case, and returns the call to time."""
