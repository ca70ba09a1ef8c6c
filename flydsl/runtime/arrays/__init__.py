"""Arrays of any library: their description, their memory and their allocation."""
