"""Routes for collectives."""
