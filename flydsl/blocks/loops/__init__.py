"""How threads walk over their elements."""
