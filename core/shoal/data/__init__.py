"""What dataset plugins are written with."""
