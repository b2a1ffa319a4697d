"""One Shoal plugin of each kind."""
