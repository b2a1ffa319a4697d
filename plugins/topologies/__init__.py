"""Routes for collectives, and graphs for gossip."""
